// A process with plain functions to probe with `--function`. See script.h for the common verbs.
//
//   call [form=endbr|sub|push]     one call of a tiny function that starts with that instruction
//   throw                          an exception that passes through two probed frames, and is caught
//   swap                           a probed function that leaves by swapcontext, and comes back
//   threads [n=4] [times=N]        new threads that each make that many calls
//   fork                           a child that waits, and is killed with its parent
//   exec                           become this program again
//   seccomp                        kill on any system call that this program does not make
//   load path=LIBRARY, plug, unload        dlopen a library, call its `plugged`, dlclose it
//   print                          print the sum of all results, which probes must not change
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <ucontext.h>

#include <atomic>
#include <stdexcept>

#include "script.h"

#define PROBED extern "C" __attribute__((noipa))

#ifdef __x86_64__
#define DEFINE(name, body) \
    extern "C" long name(long); \
    asm(".text; .globl " #name "; .type " #name ",@function; " #name ": .cfi_startproc; " body \
        "; .cfi_endproc; .size " #name ",.-" #name)
// As compilers write them: with a frame, and with the stack protector's jump before the epilogue.
#define GUARDED(result) result "; cmp %rsp, %rsp; jne 1f; 1: "
DEFINE(leaf_endbr, "endbr64; push %rbx; .cfi_adjust_cfa_offset 8; " GUARDED("lea 1(%rdi), %rax")
       "pop %rbx; .cfi_adjust_cfa_offset -8; ret");
DEFINE(leaf_sub, "sub $24, %rsp; .cfi_adjust_cfa_offset 24; test %rdi, %rdi; js 2f; 2: " GUARDED("lea 2(%rdi), %rax")
       "add $24, %rsp; .cfi_adjust_cfa_offset -24; ret");
DEFINE(leaf_push, "push %rbx; .cfi_adjust_cfa_offset 8; lea 3(%rdi), %rax; pop %rbx; .cfi_adjust_cfa_offset -8; ret");
#else
// Without a branch, the entry's probe would slide onto the `ret`, and the call would have no length.
#define DEFINE(name, addend) PROBED long name(long value) { asm volatile("b 1f; 1:"); return value + addend; }
DEFINE(leaf_endbr, 1)
DEFINE(leaf_sub, 2)
DEFINE(leaf_push, 3)
#endif

std::atomic<long> sum;
ucontext_t outer, inner;
void* library;

PROBED long thrower(long value) {
    if (value >= 0) throw std::runtime_error("expected");
    return leaf_push(value) + 1;
}

PROBED long passer(long value) { return thrower(value) + 1; }

PROBED long catcher(long value) {
    try {
        return passer(value);
    } catch (const std::runtime_error&) {
        return 7;
    }
}

PROBED void switcher() {
    swapcontext(&inner, &outer);
    sum += 11;
}

void swap_stacks() {
    static char stack[1 << 16];
    getcontext(&inner);
    inner.uc_stack = {stack, 0, sizeof stack};
    inner.uc_link = &outer;
    makecontext(&inner, switcher, 0);
    swapcontext(&outer, &inner);
    sum += leaf_push(0);
    swapcontext(&outer, &inner);
}

void filter_system_calls() {
    // Every call that a program makes is below this number, or is one of the later ones from `pidfd_send_signal` on.
    sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JGE, 335, 0, 2),
                           BPF_JUMP(BPF_JMP | BPF_JGE, 424, 1, 0), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
                           BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    sock_fprog program{5, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) fail("seccomp");
}

int main(int, char** argv) {
    script.verbs["call"] = [](const Words& words) -> Action {
        auto leaf = words.choice<long (*)(long)>("form", "push", {{"endbr", leaf_endbr}, {"sub", leaf_sub}, {"push", leaf_push}});
        return [leaf] { sum.store(leaf(sum.load(std::memory_order_relaxed)), std::memory_order_relaxed); };
    };
    script.on("throw", [](const Words&) { sum += catcher(1); });
    script.on("swap", [](const Words&) { swap_stacks(); });
    script.on("threads", [](const Words& words) {
        std::vector<std::thread> threads(words.number("n", 4));
        for (auto& thread : threads) {
            thread = std::thread([times = words.number("times", 1)] {
                for (long i = 0; i < times; i++) sum += leaf_push(i) + catcher(i % 64 ? -1 : 1);
            });
        }
        for (auto& thread : threads) thread.join();
    });
    script.on("fork", [](const Words&) {
        if (pid_t child = fork()) return (void)dprintf(1, "child %d\n", child);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        while (true) leaf_push(usleep(1000));
    });
    script.on("exec", [argv](const Words&) { execv(argv[0], argv); });
    script.on("seccomp", [](const Words&) { filter_system_calls(); });
    script.on("load", [](const Words& words) { (library = dlopen(words.text("path").c_str(), RTLD_NOW)) ?: (fail(dlerror()), nullptr); });
    script.on("plug", [](const Words&) { sum += reinterpret_cast<long (*)(long)>(dlsym(library, "plugged"))(1); });
    script.on("unload", [](const Words&) { dlclose(library); });
    script.on("print", [](const Words&) { dprintf(1, "sum %ld\n", sum.load()); });
    script.run(std::stoi(env("RANK", "0")));
}
