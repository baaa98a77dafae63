// A library to load late, and a stand-in for a C entry point that may take a return probe.
#include <unistd.h>

#ifdef SHIFTED
// Another release, in which everything lies elsewhere.
long shift(long value) { return value * getpid() + getppid(); }
#endif

__attribute__((noipa)) int aclrtSetDevice(int device) { return getpid() < 0 ? device : 0; }

long plugged(long value) { return aclrtSetDevice(value) + 5; }
