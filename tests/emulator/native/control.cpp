// Errors, settings, the log of calls, and the functions through which Python controls the emulator.
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "emulator.h"

bool executing = true;
thread_local int value_supplier_depth;
static thread_local cudaError_t last_error;
static bool logging;
DEFINE_STATIC(state_mutex, std::recursive_mutex)
DEFINE_STATIC(log_text, std::string)

std::unique_lock<std::recursive_mutex> lock_state() { return std::unique_lock(state_mutex()); }

int get_setting(const char* variable, int fallback) {
  const char* value = getenv(variable);
  return value ? atoi(value) : fallback;
}

double get_time_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void log_event(const char* kind, const char* detail) {
  if (!logging) return;
  auto lock = lock_state();
  log_text().append(kind).append(*detail ? " " : "").append(detail).append("\n");
}

void abort_with_message(const char* format, ...) {
  char message[1000];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "[emulator] %s\n", message);
  abort();
}

cudaError_t set_last_error(cudaError_t error) { return last_error = error; }

extern "C" {

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "an error of the emulated driver";
  return CUDA_SUCCESS;
}

// For `tests/emulator/__init__.py`.

void emu_set_logging(int on) {
  auto lock = lock_state();
  logging = on;
  if (on) log_text().clear();
}

const char* emu_get_log() { return log_text().c_str(); }

void emu_stop_executing() { executing = false; }

// For `values.cpp`.

int* emu_get_value_supplier_depth() { return &value_supplier_depth; }

void emu_record_kernel(const char* name) { log_event("K", name); }

void emu_submit(cudaStream_t stream, std::function<void()>* work) { submit_work(stream, *work); }

}  // extern "C"
