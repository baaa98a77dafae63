// The device: one thread that runs this process's kernels in launch order, whatever their stream.
#pragma once

#include <vector>

#include "cuda.h"

using Kernel = std::vector<Meeting>;
// A kernel's place in the launch order, from 1.
using Ticket = uint64_t;

// What the caller has announced with doubleExpect since the last launch.
Kernel take_expected();
Ticket device_launch(const Kernel& kernel);
bool device_has_finished(Ticket ticket);
void device_wait(Ticket ticket);
Ticket device_last_ticket();

void note_launch();
void note_host_allocation(void* pointer, size_t size);
