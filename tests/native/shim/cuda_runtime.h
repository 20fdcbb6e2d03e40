// As much of CUDA as csrc/cuda uses, on the host, so that its kernels run under the sanitizers.
// A block's threads are fibers, and blocks run one after another: it cannot show races between
// streams, or speed.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <typeinfo>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define CUDART_VERSION 13000

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
extern dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorInsufficientDriver,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorCallRequiresNewerDriver,
  cudaErrorNoKernelImageForDevice,
};
enum {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaMemcpyHostToDevice,
};
enum { cudaStreamNonBlocking };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
using cudaStream_t = void*;
struct cudaFuncAttributes {
  int ptxVersion;
};
struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace shim {
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t&, const void* kernel, const std::type_info& arguments,
                   const std::function<void()>& body);
double shuffle(double value, unsigned source_lane);
// PTX's mma.m16n8k8 on TF32, which drops the last 13 bits of each factor.
void mma(float (&sum)[4], const float (&a)[4], const float (&b)[2]);
int architecture();
// The approximate instructions. Each errs by about as much as CUDA's manuals allow it to.
float reciprocal(float x);
float rough_log(float x);
void rough_sincos(float angle, float* sine, float* cosine);
}  // namespace shim

// Device 0 is an H100, device 1 a T4 (sm_75) and device 3 an A100. Device 2 has an old driver.
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int device);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "refused by the shim"; }

// Stream 1 counts as one that is being captured. Its launches run at once all the same.
inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatus(stream == cudaStream_t(1)), cudaSuccess;
}
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return *stream = nullptr, cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaMalloc(void** data, std::size_t bytes);
cudaError_t cudaFree(void* data);

inline cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t) {
  return std::memset(data, value, bytes), cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, int,
                                   cudaStream_t) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}

template <class Arguments>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Arguments)) {
  return attributes->ptxVersion = shim::architecture(), cudaSuccess;
}
template <class Arguments>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Arguments), int, int bytes) {
  return shim::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}
template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  return shim::launch(*config, reinterpret_cast<const void*>(kernel), typeid(Arguments),
                      [&] { kernel(arguments); });
}

void __syncthreads();
template <class T>
T __shfl_down_sync(unsigned, T value, int step) {
  return T(shim::shuffle(value, threadIdx.x % 32 + step));
}
template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return T(shim::shuffle(value, (threadIdx.x % 32) ^ mask));
}

inline unsigned __umulhi(unsigned a, unsigned b) { return std::uint64_t(a) * b >> 32; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

template <class T>
void sincospi(T x, T* sine, T* cosine) {
  const long double angle = x * 3.14159265358979323846264338327950288L;
  *sine = T(std::sin(angle)), *cosine = T(std::cos(angle));
}
#define sincospif sincospi<float>
#define __logf shim::rough_log
#define __sincosf shim::rough_sincos
