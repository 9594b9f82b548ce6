// What a translated kernel sees of the GPU thread that runs it. This header is both C and C++.
#pragma once

// The members have the names of PTX's special registers.
struct ThreadPosition {
  unsigned tid[3], ntid[3], ctaid[3], nctaid[3], laneid;
};

extern const struct ThreadPosition* emu_thread;
extern char emu_shared_memory[];

// Waits for all threads of the block.
void emu_barrier(void);
// Waits for all lanes of the warp, and returns the value that each of them gave.
unsigned long long* emu_exchange_in_warp(unsigned long long value);
// PTX's %globaltimer, in nanoseconds.
unsigned long long emu_read_timer(void);
// Ends the process unless these bytes lie within one allocation on the kernel's device.
void emu_check_bounds(unsigned long long address, unsigned bytes);
// Ends the process, and names the kernel.
void emu_abort_kernel(const char* what, unsigned long long address);
