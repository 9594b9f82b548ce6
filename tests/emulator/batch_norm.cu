// PyTorch's wheel holds no PTX, but its headers hold the source of the batch-norm kernels.
// Naming each kernel's launcher here makes nvcc emit the PTX that the emulator executes.
#include <ATen/native/cuda/Resize.h>
#include <ATen/native/Resize.h>
#include <ATen/native/cuda/Normalization.cuh>

namespace at::native {

template <class Value, class Sum>
void instantiate(const Tensor& t) {
  batch_norm_stats_cuda_template<Value, int32_t, InvStd>(t, t, t, 0);
  batch_norm_stats_channels_last_cuda_template<Value, InvStd>(t, t, t, 0);
  batch_norm_elemt_cuda_template<Value, Sum, int32_t>(t, t, t, t, t, t);
  batch_norm_elemt_cuda_template<Value, Value, int32_t>(t, t, t, t, t, t);
  batch_norm_gather_stats_cuda_template<Value, Sum, int32_t>(t, t, t, t, 0, 0, t);
  batch_norm_gather_stats_cuda_template<Value, Sum, int64_t>(t, t, t, t, 0, 0, t);
  batch_norm_backward_reduce_cuda_template<Value, Sum, int32_t>(t, t, t, t, t, 1, 1, 1);
  batch_norm_backward_reduce_cuda_template<Value, Value, int32_t>(t, t, t, t, t, 1, 1, 1);
  batch_norm_backward_elemt_cuda_template<Value, Sum, int32_t>(t, t, t, t, t, t, t, t);
}

void instantiate_all(const Tensor& t) {
  instantiate<float, float>(t);
  instantiate<double, double>(t);
  instantiate<Half, float>(t);
  instantiate<BFloat16, float>(t);
}

}  // namespace at::native
