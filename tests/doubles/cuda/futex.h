// Sleeping on a word, within a process or across those that share it.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <ctime>

// Returns at once if the word is no longer `seen`.
inline void futex_wait(const std::atomic<uint32_t>& word, uint32_t seen, const timespec* at_most = nullptr) {
    syscall(SYS_futex, &word, FUTEX_WAIT, seen, at_most);
}

inline void futex_wake(const std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX); }
