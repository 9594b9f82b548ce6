// A library that is preloaded in place of the CUDA runtime, the CUDA driver and NCCL.
// Device memory is host memory, and work runs as soon as it is submitted, unless a graph captures
// it. This header holds what the library's files share.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

// PyTorch registers its kernels before this library's constructors have run, and frees memory
// after its destructors have. So each container is made on first use and is never destroyed.
#define DEFINE_STATIC(name, ...)                  \
  static __VA_ARGS__& name() {              \
    static auto* value = new __VA_ARGS__(); \
    return *value;                          \
  }

// control.cpp

// Guards the tables of kernels, allocations and capturing streams, and the log.
std::unique_lock<std::recursive_mutex> lock_state();
int get_setting(const char* variable, int fallback);
double get_time_seconds();
// Adds a line to the log that `tests.emulator.record_events` reads.
void log_event(const char* kind, const char* detail = "");
// Ends the process. The code under test could ignore an error code.
[[noreturn]] void abort_with_message(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Sets the error that `cudaGetLastError` returns, and returns it too.
cudaError_t set_last_error(cudaError_t error);
// False once only host code is to run.
extern bool executing;
// Above zero while `values.cpp` runs an operator's host code, whose kernels are then skipped.
extern thread_local int value_supplier_depth;

// device.cpp

extern thread_local int current_device;

// memory.cpp

struct Allocation {
  uintptr_t start, size;
  int device;  // -1 for pinned host memory

  bool contains(uintptr_t address, size_t bytes) const {
    return start <= address && address + bytes <= start + size;
  }
};

// The allocation around these bytes, or null.
const Allocation* find_allocation(uintptr_t address, size_t bytes);

// streams.cpp

// Runs the work now, or adds it to the graph that the stream is capturing.
void submit_work(cudaStream_t stream, std::function<void()> work);
// The error of a call that a capture in global mode forbids to all threads; otherwise success.
cudaError_t check_unsafe_call(const char* name);

// kernels.cpp and threads.cpp

struct Kernel {
  std::string name;
  std::string ptx;  // empty for PyTorch's own kernels

  // These come from the library that the translator makes, at the first launch.
  void (*entry)(void** arguments) = nullptr;
  int parameter_count = 0;
  const int* parameter_sizes = nullptr;
  int static_shared_bytes = 0;
};

void run_grid(const Kernel& kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes);
