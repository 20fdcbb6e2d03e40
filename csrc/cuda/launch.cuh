// Launching kernels: on the caller's stream, checked, and with no synchronisation.
#pragma once

#include <algorithm>

#include "cuda/block.h"
#include "kernels.h"
#include "primitives.h"

namespace lv {

// Kernels stride over their work, so no grid need be larger.
constexpr Index kMaxBlocks = 1 << 16;

void launch(const ReparameterizeKlForward&, const Place&);
void launch(const ReparameterizeKlBackward&, const Place&);
void launch(const ReconstructionLossForward&, const Place&);
void launch(const ReconstructionLossBackward&, const Place&);
void launch(const CategoricalLossForward&, const Place&);
void launch(const CategoricalLossBackward&, const Place&);
void launch(const GuidanceLossBackward&, const Place&);
void launch(const WarpForward&, const Place&);
void launch(const WarpBackward&, const Place&);
void launch(const Adam&, const Place&);

// Throws if the status is an error.
void check(cudaError_t status);
// The most shared memory that a block may ask for.
int shared_limit(int device);

inline unsigned blocks_for(Index tasks, Index per_block) {
  return unsigned(least(ceil_div(tasks, per_block), kMaxBlocks));
}

inline cudaLaunchConfig_t launch_config(dim3 grid, Index shared_bytes, const Place& place) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(place.stream);
  return config;
}

template <class Arguments>
void start(void (*kernel)(Arguments), dim3 grid, Index shared_bytes, const Place& place,
           const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "the limit on a kernel's parameters");
  if (grid.x == 0 || grid.y == 0) return;
  if (shared_bytes > 48 * 1024) {
    // Always the device's limit, so that launches from two threads cannot lower it for each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_limit(place.device)));
  }
  const cudaLaunchConfig_t config = launch_config(grid, shared_bytes, place);
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

extern __shared__ __align__(16) double shared_memory[];

// The sum over each run of `lanes` threads, a power of two, in the run's first thread. Every thread
// of the block must call it; `scratch` is one shared value for each warp.
template <class T>
LV_DEVICE T sum_threads(T value, int lanes, T* scratch) {
  for (int step = least(lanes, kWarp) / 2; step > 0; step /= 2) {
    value += __shfl_down_sync(0xFFFFFFFFu, value, step);
  }
  if (lanes <= kWarp) return value;
  const int warp = threadIdx.x / kWarp;
  if (threadIdx.x % kWarp == 0) scratch[warp] = value;
  __syncthreads();
  for (int other = 1; threadIdx.x % lanes == 0 && other < lanes / kWarp; ++other) {
    value += scratch[warp + other];
  }
  __syncthreads();
  return value;
}

}  // namespace lv
