// Registering, translating and launching kernels.
// PyTorch's kernels arrive through the runtime, by name. Triton's arrive through the driver, as a
// "binary" that `startup/sitecustomize.py` has replaced with the kernel's PTX.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <unordered_map>
#include <vector>

#include "emulator.h"

struct CUmod_st {
  std::string ptx;
};

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// PyTorch's kernels, by the address of the host stub of each.
DEFINE_STATIC(registered_kernels, std::unordered_map<const void*, Kernel>)
// The arguments of `kernel<<<...>>>`, between the two calls that nvcc makes of that syntax.
static thread_local Launch pushed_launches[8];
static thread_local int pushed_count;

static Kernel& get_registered_kernel(const void* host_function) {
  auto lock = lock_state();
  return registered_kernels()[host_function];
}

// Returns the path of a library that holds the kernel as host code. It is made once per machine.
static std::string translate_kernel(const Kernel& kernel) {
  size_t digest = std::hash<std::string>()(kernel.name + kernel.ptx);
  std::string stem = std::string(getenv("EMU_KERNELS")) + "/" + std::to_string(digest);
  std::string library = stem + ".so", source = getenv("EMU_BATCH_NORM_PTX");
  // Ranks request the same kernel concurrently. The lock lets only one translate it.
  int lock = open((stem + ".lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  flock(lock, LOCK_EX);
  if (access(library.c_str(), R_OK) != 0) {
    if (!kernel.ptx.empty()) {
      source = stem + ".ptx";
      std::ofstream(source) << kernel.ptx;
    }
    std::string command = getenv("EMU_TRANSLATE");
    for (const std::string& word : {source, kernel.name, library}) command += " '" + word + "'";
    if (system(command.c_str()) != 0)
      abort_with_message("UNEMULATED kernel %s", kernel.name.c_str());
  }
  close(lock);
  return library;
}

static void load_kernel(Kernel& kernel) {
  auto lock = lock_state();
  if (kernel.entry) return;
  void* library = dlopen(translate_kernel(kernel).c_str(), RTLD_NOW);
  if (!library) abort_with_message("%s", dlerror());
  kernel.entry = reinterpret_cast<void (*)(void**)>(dlsym(library, "entry"));
  kernel.parameter_count = *static_cast<int*>(dlsym(library, "parameter_count"));
  kernel.parameter_sizes = static_cast<int*>(dlsym(library, "parameter_sizes"));
  kernel.static_shared_bytes = *static_cast<int*>(dlsym(library, "static_shared_bytes"));
}

static bool is_valid_configuration(dim3 grid, dim3 block) {
  unsigned threads = block.x * block.y * block.z;
  bool empty = !grid.x || !grid.y || !grid.z || !threads;
  return !empty && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535 && threads <= 1024;
}

static cudaError_t launch_kernel(Kernel& kernel, Launch config, void** arguments) {
  log_event("K", kernel.name.c_str());
  if (!is_valid_configuration(config.grid, config.block))
    return set_last_error(cudaErrorInvalidConfiguration);
  if (!executing || value_supplier_depth) return cudaSuccess;
  if (!kernel.ptx.empty() && get_setting("EMU_BROKEN_TRITON", 0)) return cudaSuccess;
  load_kernel(kernel);
  // A captured launch runs later, so it needs its own copy of the arguments.
  std::vector<std::string> copies;
  for (int i = 0; i < kernel.parameter_count; i++)
    copies.emplace_back(static_cast<char*>(arguments[i]), kernel.parameter_sizes[i]);
  submit_work(config.stream, [&kernel, config, copies, device = current_device]() mutable {
    std::vector<void*> pointers;
    for (std::string& copy : copies) pointers.push_back(copy.data());
    std::swap(device, current_device);
    run_grid(kernel, config.grid, config.block, pointers.data(), config.shared_bytes);
    std::swap(device, current_device);
  });
  return cudaSuccess;
}

extern "C" {

// The code that nvcc generates calls these.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}

void __cudaUnregisterFatBinary(void**) {}

void __cudaRegisterVar(...) {}

void __cudaRegisterFunction(void**, const char* host_function, char*, const char* name, ...) {
  get_registered_kernel(host_function).name = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed_launches[pushed_count++] = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  const Launch& pushed = pushed_launches[--pushed_count];
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(Kernel** kernel, const void* host_function) {
  *kernel = &get_registered_kernel(host_function);
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return launch_kernel(*kernel, {grid, block, shared, stream}, arguments);
}

// The runtime.

cudaError_t cudaLaunchKernel(const void* host_function, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  return launch_kernel(get_registered_kernel(host_function), {grid, block, shared, stream},
                       arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* host_function,
                                void** arguments) {
  return cudaLaunchKernel(host_function, config->gridDim, config->blockDim, arguments,
                          config->dynamicSmemBytes, config->stream);
}

// Only ptxas knows a kernel's registers, so every kernel claims to need few.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

// The driver.

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  log_event("moduleLoad");
  *module = new CUmod_st{static_cast<const char*>(ptx)};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(new Kernel{name, module->ptx});
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, nullptr);
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = attributes.maxThreadsPerBlock;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = attributes.numRegs;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void**) {
  Launch launch{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return CUresult(launch_kernel(*reinterpret_cast<Kernel*>(function), launch, arguments));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  dim3 block(config->blockDimX, config->blockDimY, config->blockDimZ);
  Launch launch{grid, block, config->sharedMemBytes, config->hStream};
  return CUresult(launch_kernel(*reinterpret_cast<Kernel*>(function), launch, arguments));
}

}  // extern "C"
