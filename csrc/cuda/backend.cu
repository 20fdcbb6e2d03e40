#include <stdexcept>
#include <string>
#include <string_view>

#include "cuda/launch.cuh"
#include "cuda/step/call.h"
#include "cuda/step/runtime.h"
#include "cuda/step/tiling.h"
#include "saved.h"

namespace lv {
namespace {

// A kernel that has no launch of its own runs on the step's engine.
template <class Arguments>
void launch(const Arguments& arguments, const Place& place) {
  step::run_call(arguments, place);
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("CUDA error in lvae_fast: ") + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion ||
      status == cudaErrorCallRequiresNewerDriver) {
    message += ". It was built with CUDA toolkit " + std::to_string(CUDART_VERSION / 1000) + "." +
               std::to_string(CUDART_VERSION % 1000 / 10) +
               ", which is newer than the driver: update the driver, or reinstall with CUDA_HOME "
               "set to an older toolkit";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    message +=
        ". It was built for " LV_ARCHITECTURES ": reinstall with this GPU in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

int shared_limit(int device) {
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return bytes;
}

void run(const Kernel& kernel, const Place& place) {
  // Python has made this torch's current device; a thread may still lack its context.
  check(cudaSetDevice(place.device));
  std::visit([&](const auto& p) { launch(p, place); }, kernel);
}

Index most_rows(Index groups, const std::vector<Index>& widths, bool is_guidance, bool is_double,
                int device) {
  step::set_device(device);
  const DType dtype = is_double ? DType::f64 : DType::f32;
  return step::most_rows_in_call(step::device_at(device, dtype), groups, widths, is_guidance);
}

Index mlp_saved_elements(const Network& network, Index rows) {
  return SavedLayers<Index>(rows, network.groups(), network.widths(), network.activations).end;
}

// The tests' host shim runs these kernels on the CPU's memory.
bool takes_gpu_memory() { return std::string_view(LV_ARCHITECTURES) != "shim"; }

const char* architectures() { return LV_ARCHITECTURES; }

}  // namespace lv
