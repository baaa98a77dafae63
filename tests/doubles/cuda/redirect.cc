// Sends a library's statically linked CUDA runtime to the double.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "cuda.h"

namespace {

// Most of the runtime need only succeed.
int succeed() { return 0; }

struct [[gnu::packed]] Jump {
#if defined(__x86_64__)
    uint8_t code[6] = {0xff, 0x25, 0, 0, 0, 0};  // jmp [rip]
#else
    uint32_t code[2] = {0x58000050, 0xd61f0200};  // ldr x16, .+8; br x16
#endif
    void* target;
};

void check(bool ok, const char* what) {
    if (ok) return;
    perror(what);
    abort();
}

}  // namespace

void doubleRedirectRuntime(void* library) {
    link_map* map;
    check(dlinfo(library, RTLD_DI_LINKMAP, &map) == 0, "dlinfo");
    // A stripped library has its original beside it.
    int file = open((std::string(map->l_name) + ".symbols").c_str(), O_RDONLY);
    if (file < 0) file = open(map->l_name, O_RDONLY);
    // A uprobe is not placed in a mapping that is writable at that moment, so mprotect would race with a tracer.
    int memory = open("/proc/self/mem", O_WRONLY);
    check(file >= 0 && memory >= 0, map->l_name);
    size_t size = lseek(file, 0, SEEK_END);
    char* image = static_cast<char*>(mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0));

    auto* header = reinterpret_cast<Elf64_Ehdr*>(image);
    auto* sections = reinterpret_cast<Elf64_Shdr*>(image + header->e_shoff);
    for (Elf64_Shdr* table = sections; table < sections + header->e_shnum; table++) {
        if (table->sh_type != SHT_SYMTAB) continue;
        auto* symbols = reinterpret_cast<Elf64_Sym*>(image + table->sh_offset);
        for (Elf64_Sym* symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbol; symbol++) {
            const char* name = image + sections[table->sh_link].sh_offset + symbol->st_name;
            bool is_runtime = strncmp(name, "cuda", 4) == 0 && isupper(name[4]) && !strchr(name, '.');
            if (!is_runtime || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || symbol->st_size < sizeof(Jump)) continue;
            Jump jump;
            jump.target = dlsym(RTLD_DEFAULT, ("double_" + std::string(name)).c_str()) ?: reinterpret_cast<void*>(succeed);
            check(pwrite(memory, &jump, sizeof jump, map->l_addr + symbol->st_value) == sizeof jump, name);
        }
    }
    munmap(image, size);
    close(file);
    close(memory);
}
