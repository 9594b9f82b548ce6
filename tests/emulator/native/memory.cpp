// Allocations, their sharing between processes, copies and fills.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "emulator.h"

DEFINE_STATIC(allocations, std::map<uintptr_t, Allocation>)

// The contents of a cudaIpcMemHandle_t.
struct SharedAllocation {
  pid_t owner;
  int descriptor, device;
  size_t size;
  ino_t inode;  // Makes the handle unique when a descriptor is reused.
};

// The exported allocations, by start address.
DEFINE_STATIC(shared_allocations, std::map<void*, SharedAllocation>)

// A gap after each allocation keeps an overrun from landing in the next one.
static constexpr size_t GAP_BYTES = 4096;
static constexpr size_t MAX_POISONED_BYTES = 32 << 20;

const Allocation* find_allocation(uintptr_t address, size_t bytes) {
  auto lock = lock_state();
  auto after = allocations().upper_bound(address);
  if (after == allocations().begin()) return nullptr;
  const Allocation& found = std::prev(after)->second;
  return found.contains(address, bytes) ? &found : nullptr;
}

static cudaError_t allocate_memory(const char* call, void** pointer, size_t size, int device) {
  if (cudaError_t error = check_unsafe_call(call)) return error;
  log_event(call);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, size + GAP_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*pointer == MAP_FAILED) return set_last_error(cudaErrorMemoryAllocation);
  // Bytes of all ones read as NaN, so that a value which was never written shows.
  if (executing && size <= MAX_POISONED_BYTES) memset(*pointer, 0xff, size);
  auto lock = lock_state();
  allocations()[uintptr_t(*pointer)] = {uintptr_t(*pointer), size, device};
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return allocate_memory("cudaMalloc", pointer, size, current_device);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return allocate_memory("cudaHostAlloc", pointer, size, -1);
}

cudaError_t cudaFree(void* pointer) {
  auto lock = lock_state();
  if (auto entry = allocations().extract(uintptr_t(pointer)))
    munmap(pointer, entry.mapped().size + GAP_BYTES);
  if (auto entry = shared_allocations().extract(pointer)) close(entry.mapped().descriptor);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

// Moves the allocation into a memory file, which other processes open through /proc.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  auto lock = lock_state();
  if (!allocations().count(uintptr_t(pointer))) return set_last_error(cudaErrorInvalidValue);
  if (!shared_allocations().count(pointer)) {
    auto [start, size, device] = allocations()[uintptr_t(pointer)];
    int file = memfd_create("emulated-device-memory", MFD_CLOEXEC);
    struct stat status;
    if (write(file, pointer, size) != ssize_t(size) || fstat(file, &status) != 0 ||
        mmap(pointer, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
      return set_last_error(cudaErrorMemoryAllocation);
    shared_allocations()[pointer] = {getpid(), file, device, size, status.st_ino};
  }
  *handle = {};
  memcpy(handle, &shared_allocations()[pointer], sizeof(SharedAllocation));
  return cudaSuccess;
}

// The mapping belongs to the current device, so only that device's kernels may access it.
cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned) {
  SharedAllocation shared;
  memcpy(&shared, &handle, sizeof shared);
  if (shared.owner == getpid()) return set_last_error(cudaErrorDeviceUninitialized);
  if (shared.device != current_device && get_setting("EMU_NO_PEER_ACCESS", 0))
    return set_last_error(cudaErrorPeerAccessUnsupported);
  auto path = "/proc/" + std::to_string(shared.owner) + "/fd/" + std::to_string(shared.descriptor);
  int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return set_last_error(cudaErrorInvalidResourceHandle);
  *pointer = mmap(nullptr, shared.size + GAP_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (*pointer == MAP_FAILED) return set_last_error(cudaErrorMapBufferObjectFailed);
  auto lock = lock_state();
  allocations()[uintptr_t(*pointer)] = {uintptr_t(*pointer), shared.size, current_device};
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) { return cudaFree(pointer); }

// All work has finished when it is submitted, so an event has nothing to share.
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t) {
  *handle = {};
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  attributes->type = cudaMemoryTypeUnregistered;
  attributes->device = cudaInvalidDeviceId;
  if (const Allocation* found = find_allocation(uintptr_t(pointer), 0)) {
    attributes->type = found->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(found->device, 0);
  }
  return cudaSuccess;
}

// Triton's launcher calls this for each tensor, to ask for its address on the device.
CUresult cuPointerGetAttribute(void* result, CUpointer_attribute, CUdeviceptr address) {
  if (!find_allocation(address, 0)) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(result) = address;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  bool to_host = kind == cudaMemcpyDeviceToHost, to_device = kind == cudaMemcpyHostToDevice;
  log_event("memcpy", to_host ? "D2H" : to_device ? "H2D" : "D2D");
  if (!executing && to_host) {
    // No kernel has written the source, so the host gets zeros. But a single int is the result of
    // `nonzero`, with which nn.SyncBatchNorm counts the ranks that have data, and that is two.
    memset(to, 0, bytes);
    if (bytes == sizeof(int)) *static_cast<int*>(to) = 2;
  } else if (to_host || to_device || (executing && !value_supplier_depth)) {
    submit_work(stream, [=] { memmove(to, from, bytes); });
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  if (cudaError_t error = check_unsafe_call("cudaMemcpy")) return error;
  log_event("SYNC", "memcpy");
  memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  log_event("memset");
  if (executing && !value_supplier_depth) submit_work(stream, [=] { memset(to, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  memset(to, value, bytes);
  return cudaSuccess;
}

}  // extern "C"
