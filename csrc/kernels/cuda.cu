#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels/combine.cuh"
#include "kernels/repack.cuh"

namespace ntp {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class Args>
void run(void (*kernel)(Args), const Args& args, const CudaLaunch& launch) {
  if (args.tiles == 0) return;
  check(cudaSetDevice(launch.device));
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(args.tiles, launch.max_blocks));
  kernel<<<blocks, kThreads, 0, reinterpret_cast<cudaStream_t>(launch.stream)>>>(args);
  check(cudaGetLastError());
}

}  // namespace

void combine_cuda(const CombineArgs& args, const CudaLaunch& launch) {
  with_types(args.dst_type, args.src_type, [&](auto dst, auto src) {
    run(combine_kernel<decltype(dst), decltype(src)>, args, launch);
  });
}

void repack_cuda(const RepackArgs& args, const CudaLaunch& launch) {
  run(repack_kernel, args, launch);
}

void load_cuda_kernels(int device) {
  check(cudaSetDevice(device));
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, repack_kernel));
  check(cudaFuncGetAttributes(&attributes, combine_kernel<float, float>));
  check(cudaFuncGetAttributes(&attributes, combine_kernel<float, BFloat16>));
  check(cudaFuncGetAttributes(&attributes, combine_kernel<BFloat16, float>));
  check(cudaFuncGetAttributes(&attributes, combine_kernel<BFloat16, BFloat16>));
}

}  // namespace ntp
