// The devices, which describe themselves as H100s, and their contexts.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "emulator.h"

thread_local int current_device;

static constexpr int VERSION = 13000;
static constexpr size_t MEMORY_BYTES = 8ull << 30;

static int get_device_count() { return get_setting("EMU_GPUS", 2); }

// The runtime and the driver give their attributes the same numbers.
static int get_attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

// A context is its device's index plus one, so that it is never null.
static CUcontext get_context(int device) { return reinterpret_cast<CUcontext>(device + 1L); }

static CUresult return_not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = get_device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= get_device_count()) return set_last_error(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, "Emulated H100");
  p.pciBusID = device;
  p.totalGlobalMem = MEMORY_BYTES;
  p.unifiedAddressing = 1;
  p.major = get_attribute(cudaDevAttrComputeCapabilityMajor);
  p.multiProcessorCount = get_attribute(cudaDevAttrMultiProcessorCount);
  p.warpSize = get_attribute(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = get_attribute(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsDim[0] = p.maxThreadsDim[1] = p.maxThreadsPerBlock;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = get_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = get_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.maxGridSize[0] = get_attribute(cudaDevAttrMaxGridDimX);
  p.maxGridSize[1] = p.maxGridSize[2] = get_attribute(cudaDevAttrMaxGridDimY);
  p.regsPerBlock = p.regsPerMultiprocessor = get_attribute(cudaDevAttrMaxRegistersPerBlock);
  p.sharedMemPerBlock = get_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = get_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.l2CacheSize = get_attribute(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = get_attribute(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = get_attribute(which);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = MEMORY_BYTES;
  return cudaSuccess;
}

// PyTorch asks for many driver functions at once, and calls few of them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(return_not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver's side of the same.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }

CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = get_attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = get_context(current_device);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = get_context(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

}  // extern "C"
