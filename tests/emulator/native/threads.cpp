// Runs a kernel's grid. Blocks run one after another, and each thread of a block is a fiber.
// A warp runs as far ahead of the others as barriers allow, so that a missing barrier gives a wrong
// result in one of the two orders that EMU_REVERSE chooses between.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "emulator.h"

extern "C" {
#include "threads.h"

const ThreadPosition* emu_thread;
alignas(1024) char emu_shared_memory[1 << 18];

// Saves the registers that a callee must keep, stores the stack pointer in `*save`, and resumes
// the stack `resume`. `swapcontext` would do, but it makes a system call each time.
void emu_switch_stacks(void** save, void* resume);
}

asm(R"(
  .pushsection .text
  .globl emu_switch_stacks
emu_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

enum class State { READY, WAITS_FOR_WARP, WAITS_FOR_BLOCK, DONE };

struct Fiber {
  ThreadPosition position;
  State state;
  void* stack_pointer;
};

static constexpr unsigned WARP_SIZE = 32, MAX_THREADS = 1024;
// The size is no power of two, so that the tops of the stacks do not share cache sets.
static constexpr size_t STACK_BYTES = (1 << 19) + 320;

// One grid runs at a time, and this is its state.
DEFINE_STATIC(grid_mutex, std::mutex)
DEFINE_STATIC(touched_allocations, std::vector<Allocation>)
static const Kernel* running_kernel;
static void** running_arguments;
static Fiber fibers[MAX_THREADS];
static Fiber* running_fiber;
static void* scheduler_stack_pointer;
static unsigned timer_read_count;  // by the first thread of the running block
static unsigned long long lane_values[WARP_SIZE], exchanged_values[WARP_SIZE];

static void suspend_fiber(State state) {
  running_fiber->state = state;
  emu_switch_stacks(&running_fiber->stack_pointer, scheduler_stack_pointer);
}

static void run_fiber() {
  running_kernel->entry(running_arguments);
  suspend_fiber(State::DONE);
}

// A stack on which `emu_switch_stacks` pops six registers and then returns into `run_fiber`.
static void* create_stack(unsigned thread) {
  static char* stacks =
      static_cast<char*>(mmap(nullptr, STACK_BYTES * MAX_THREADS, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  void** stack = reinterpret_cast<void**>(stacks + STACK_BYTES * (thread + 1)) - 8;
  stack[6] = reinterpret_cast<void*>(run_fiber);
  return stack;
}

// Makes ready the fibers that are in this state. Returns whether there were any.
static bool wake_fibers(Fiber* first, Fiber* last, State waiting) {
  bool any = false;
  for (Fiber* fiber = first; fiber < last; fiber++) {
    if (fiber->state != waiting) continue;
    fiber->state = State::READY;
    any = true;
  }
  return any;
}

// Runs a warp until each lane has finished or waits for the whole block.
static void run_warp(Fiber* first, Fiber* last) {
  do {
    for (running_fiber = first; running_fiber < last; running_fiber++) {
      if (running_fiber->state != State::READY) continue;
      emu_thread = &running_fiber->position;
      emu_switch_stacks(&scheduler_stack_pointer, running_fiber->stack_pointer);
    }
    memcpy(exchanged_values, lane_values, sizeof lane_values);
  } while (wake_fibers(first, last, State::WAITS_FOR_WARP));
}

static void run_block(dim3 index, dim3 grid, dim3 block, bool reverse) {
  timer_read_count = 0;
  unsigned threads = block.x * block.y * block.z, warps = (threads + WARP_SIZE - 1) / WARP_SIZE;
  for (unsigned i = 0; i < threads; i++) {
    ThreadPosition position{{i % block.x, i / block.x % block.y, i / block.x / block.y},
                            {block.x, block.y, block.z},
                            {index.x, index.y, index.z},
                            {grid.x, grid.y, grid.z},
                            i % WARP_SIZE};
    fibers[i] = {position, State::READY, create_stack(i)};
  }
  do {
    for (unsigned step = 0; step < warps; step++) {
      unsigned first = WARP_SIZE * (reverse ? warps - 1 - step : step);
      run_warp(fibers + first, fibers + std::min(threads, first + WARP_SIZE));
    }
  } while (wake_fibers(fibers, fibers + threads, State::WAITS_FOR_BLOCK));
}

void run_grid(const Kernel& kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes) {
  std::lock_guard lock(grid_mutex());
  running_kernel = &kernel;
  running_arguments = arguments;
  touched_allocations().clear();
  bool reverse = get_setting("EMU_REVERSE", 0);
  uint64_t blocks = uint64_t(grid.x) * grid.y * grid.z;
  for (uint64_t step = 0; step < blocks; step++) {
    uint64_t i = reverse ? blocks - 1 - step : step;
    memset(emu_shared_memory, 0xff, kernel.static_shared_bytes + shared_bytes);  // reads as NaN
    run_block(dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y), grid, block, reverse);
  }
}

void emu_barrier() { suspend_fiber(State::WAITS_FOR_BLOCK); }

unsigned long long* emu_exchange_in_warp(unsigned long long value) {
  lane_values[emu_thread->laneid] = value;
  suspend_fiber(State::WAITS_FOR_WARP);
  return exchanged_values;
}

// A block that reads the timer repeatedly is polling for another process, so it yields the CPU.
unsigned long long emu_read_timer() {
  if (running_fiber == fibers && ++timer_read_count > 3)
    usleep(std::min(50 * timer_read_count, 5000u));
  return 1e9 * get_time_seconds();
}

void emu_check_bounds(unsigned long long address, unsigned bytes) {
  for (const Allocation& allocation : touched_allocations())
    if (allocation.contains(address, bytes)) return;
  if (const Allocation* found = find_allocation(address, bytes)) {
    if (found->device >= 0 && found->device != current_device)
      emu_abort_kernel("an access to another device's memory", address);
    touched_allocations().push_back(*found);
    return;
  }
  // A kernel's own constants, such as the tables of `sin`, lie in its library.
  Dl_info library;
  if (!dladdr(reinterpret_cast<void*>(address), &library))
    emu_abort_kernel("an access outside any allocation", address);
}

void emu_abort_kernel(const char* what, unsigned long long address) {
  abort_with_message("%s (address 0x%llx) in %s", what, address, running_kernel->name.c_str());
}
