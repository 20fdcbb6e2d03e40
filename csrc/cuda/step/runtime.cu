#include "cuda/launch.cuh"
#include "cuda/step/runtime.h"
#include "cuda/step/step_kernels.h"

namespace lv::step {
namespace {

template <class T>
StepKernel kernel_for(Variant variant) {
  return variant == Variant::rows ? step_kernel<T, Variant::rows>()
                                  : step_kernel<T, Variant::tiles>();
}
StepKernel kernel_for(DType dtype, Variant variant) {
  return dtype == DType::f64 ? kernel_for<double>(variant) : kernel_for<float>(variant);
}

cudaStream_t stream_of(const Place& place) { return static_cast<cudaStream_t>(place.stream); }

// While it lives, this thread may allocate and wait although a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace

void set_device(int index) { check(cudaSetDevice(index)); }

Device device_at(int index, DType dtype) {
  Device device;
  check(cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, index));
  device.shared_bytes = shared_limit(index);
  // What counts is the architecture that the kernels were compiled for, which may be older.
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel_for(dtype, Variant::tiles)));
  device.has_tensor_cores = attributes.ptxVersion >= 80 && dtype == DType::f32;
  int major, minor;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index));
  // Only sm_80, sm_90 and sm_100 multiply TF32 several times as fast as float32.
  device.has_fast_tf32 = device.has_tensor_cores && major <= 10 && minor == 0;
  // Graphs keep programmatic dependencies since CUDA 12.3.
  device.overlaps_launches = attributes.ptxVersion >= 90 && CUDART_VERSION >= 12030;
  for (const Variant variant : {Variant::rows, Variant::tiles}) {
    check(cudaFuncSetAttribute(kernel_for(dtype, variant),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes));
  }
  return device;
}

void start(const PlannedLaunch& launch, const LaunchArguments& arguments, DType dtype,
           const Place& place, bool overlap) {
  cudaLaunchConfig_t config = launch_config(dim3(launch.blocks), launch.shared_bytes, place);
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &attribute, config.numAttrs = overlap;
  check(cudaLaunchKernelEx(&config, kernel_for(dtype, launch.variant), arguments));
}

void* StepMemory::allocate(Index bytes) {
  void* const data = place_.allocate(bytes);
  clear(data, bytes);
  return data;
}

void StepMemory::clear(void* data, Index bytes) {
  check(cudaMemsetAsync(data, 0, bytes, stream_of(place_)));
}

// From pageable memory, cudaMemcpyAsync has read the source by the time that it returns.
void* StepMemory::upload_bytes(const void* data, Index bytes) {
  void* const copy = place_.allocate(bytes);
  check(cudaMemcpyAsync(copy, data, bytes, cudaMemcpyHostToDevice, stream_of(place_)));
  return copy;
}

// Not from torch's allocator: under torch.compile's CUDA graphs, that would hand out memory of a
// graph's own pool, in which nothing may stay alive but the graph's results.
std::shared_ptr<char> resident_copy(const std::vector<char>& bytes) {
  const RelaxedCapture relaxed;
  void* data = nullptr;
  check(cudaMalloc(&data, bytes.size()));
  const std::shared_ptr<char> copy(static_cast<char*>(data), [](char* own) {
    const RelaxedCapture relaxed;
    cudaFree(own);
  });
  cudaStream_t side;
  check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
  const std::shared_ptr<void> closer(nullptr, [side](void*) { cudaStreamDestroy(side); });
  check(cudaMemcpyAsync(data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, side));
  check(cudaStreamSynchronize(side));
  return copy;
}

bool is_capturing(const Place& place) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream_of(place), &status));
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace lv::step
