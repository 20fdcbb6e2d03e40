// The shim's scheduler. It is compiled without instrumentation, and tells the sanitizers what it
// does: to TSan, each fiber is a thread that is ordered by __syncthreads and by nothing else.
#include <cxxabi.h>
#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

constexpr struct {
  int architecture, multiprocessors, shared_bytes;
} kDevices[] = {{90, 132, 227 << 10}, {75, 40, 64 << 10}, {}, {80, 108, 163 << 10}};
namespace lv {
alignas(16) double shared_memory[kDevices[0].shared_bytes / sizeof(double)];
}

namespace {

constexpr unsigned kMostThreads = 256, kWarp = 32;
constexpr std::size_t kStack = 64 * 1024;

enum class State { ready, at_barrier, at_shuffle, at_mma, finished };
struct Fiber {
  ucontext_t context;  // for its start
  void* resume[5];     // after that, for __builtin_longjmp
  State state;
  double offered, received;
  unsigned source;
  float a[4], b[2], sum[4];
  void* tsan;
  const void* stack;
  std::size_t stack_size;
};

Fiber fibers[kMostThreads], host;
alignas(64) char stacks[kMostThreads][kStack];
const std::function<void()>* body;
std::map<const void*, int> allowed_shared;
int current_device;
// Alternate barriers use alternate tokens: one would order a fast thread's next phase before a slow
// thread's start on it.
char barrier_tokens[2], start_token, end_token;
unsigned barriers;

#ifdef SHIM_thread
void release(void* token) { __tsan_release(token); }
void acquire(void* token) { __tsan_acquire(token); }
#else
void release(void*) {}
void acquire(void*) {}
#endif

void arrived([[maybe_unused]] void* fake_stack, [[maybe_unused]] bool from_host) {
#ifdef SHIM_address
  __sanitizer_finish_switch_fiber(fake_stack, from_host ? &host.stack : nullptr,
                                  from_host ? &host.stack_size : nullptr);
#endif
}

[[noreturn]] __attribute__((noinline)) void jump_to(Fiber& to) {
  if (to.resume[1]) __builtin_longjmp(to.resume, 1);
  setcontext(&to.context);
  std::abort();
}

// Not swapcontext or longjmp, which the sanitizers intercept. The first also makes a system call.
__attribute__((noinline)) void switch_to(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  if (__builtin_setjmp(from.resume)) return arrived(fake_stack, &from != &host);
#ifdef SHIM_address
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_size);
#endif
#ifdef SHIM_thread
  __tsan_switch_to_fiber(to.tsan, __tsan_switch_to_fiber_no_sync);
#endif
  jump_to(to);
}

void wait(State state) {
  fibers[threadIdx.x].state = state;
  switch_to(fibers[threadIdx.x], host);
}

void fiber_main() {
  for (arrived(nullptr, true);; wait(State::finished)) {
    acquire(&start_token);
    (*body)();
    release(&end_token);
  }
}

void prepare_fibers() {
#ifdef SHIM_thread
  host.tsan = __tsan_get_current_fiber();
#endif
  for (unsigned t = 0; t < kMostThreads && !fibers[t].stack; ++t) {
    Fiber& fiber = fibers[t];
    getcontext(&fiber.context);
    fiber.stack = fiber.context.uc_stack.ss_sp = stacks[t];
    fiber.stack_size = fiber.context.uc_stack.ss_size = kStack;
    makecontext(&fiber.context, fiber_main, 0);
#ifdef SHIM_thread
    fiber.tsan = __tsan_create_fiber(0);
#endif
  }
}

bool all_are(Fiber* first, unsigned count, State state) {
  return std::all_of(first, first + count, [&](const Fiber& f) { return f.state == state; });
}

// Lane 4 * g + t has a[g or g + 8][t or t + 4], b[t or t + 4][g] and sum[g or g + 8][2 * t or the
// next].
void multiply(Fiber* warp) {
  const auto tf32 = [](float x) {
    return double(__uint_as_float(__float_as_uint(x) & 0xFFFFE000));
  };
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int column = lane % 4 * 2 + i % 2;
      double sum = warp[lane].sum[i];
      for (int k = 0; k < 8; ++k) {
        sum += tf32(warp[lane / 4 * 4 + k % 4].a[k / 4 * 2 + i / 2]) *
               tf32(warp[4 * column + k % 4].b[k / 4]);
      }
      warp[lane].sum[i] = float(sum);
    }
    warp[lane].state = State::ready;
  }
}

void run_block(unsigned threads) {
  for (unsigned t = 0; t < threads; ++t) fibers[t].state = State::ready;
  release(&start_token);
  while (!all_are(fibers, threads, State::finished)) {
    bool moved = false;
    for (unsigned t = 0; t < threads; ++t) {
      if (fibers[t].state != State::ready) continue;
      threadIdx.x = t, moved = true;
      switch_to(host, fibers[t]);
    }
    if (!moved) {
      std::fputs("shim: threads wait at a barrier that others never reach\n", stderr);
      std::abort();
    }
    for (Fiber* warp = fibers; warp < fibers + threads; warp += kWarp) {
      if (all_are(warp, kWarp, State::at_mma)) multiply(warp);
      if (!all_are(warp, kWarp, State::at_shuffle)) continue;
      for (unsigned lane = 0; lane < kWarp; ++lane) {
        const unsigned source = warp[lane].source;
        warp[lane].received = warp[source < kWarp ? source : lane].offered;
        warp[lane].state = State::ready;
      }
    }
    if (!all_are(fibers, threads, State::at_barrier)) continue;
    ++barriers;
    for (unsigned t = 0; t < threads; ++t) fibers[t].state = State::ready;
  }
  acquire(&end_token);
}

// 1 or -1, as a fixed but irregular function of x.
double sign_of_error(float x) { return __float_as_uint(x) * 0x9E3779B9u >> 31 ? 1 : -1; }

struct Launch {
  const std::type_info* arguments;
  unsigned blocks;
};
constexpr std::size_t kMostLaunches = 1024;
std::vector<Launch> launches;

}  // namespace

void __syncthreads() {
  char* token = &barrier_tokens[barriers % 2];
  release(token);
  wait(State::at_barrier);
  acquire(token);
}

double shim::shuffle(double value, unsigned source_lane) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = value, fiber.source = source_lane;
  wait(State::at_shuffle);
  return fiber.received;
}

void shim::mma(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
  if (architecture() < 80)
    std::fputs("shim: this device has no TF32 tensor cores\n", stderr), std::abort();
  Fiber& fiber = fibers[threadIdx.x];
  for (int i = 0; i < 4; ++i) fiber.sum[i] = sum[i], fiber.a[i] = a[i], fiber.b[i / 2] = b[i / 2];
  wait(State::at_mma);
  for (int i = 0; i < 4; ++i) sum[i] = fiber.sum[i];
}

// rcp.approx.ftz gives either neighbour of the true value, and takes denormals for zero.
float shim::reciprocal(float x) {
  const auto flushed = [](float y) { return std::fabs(y) < 0x1p-126f ? y * 0 : y; };
  return flushed(float(1 / double(flushed(x)) * (1 + sign_of_error(x) * 0x1.Fp-26)));
}

float shim::rough_log(float x) {
  const double exact = std::log(double(x));
  if (!std::isfinite(exact)) return float(exact);
  const double error = x >= 0.5f && x <= 2 ? 3.4e-7 : std::ldexp(2.5, std::ilogb(exact) - 23);
  return float(exact + sign_of_error(x) * error);
}

void shim::rough_sincos(float angle, float* sine, float* cosine) {
  const double error = std::fabs(angle) <= float(M_PI) ? 4.2e-7 : NAN;
  *sine = float(std::sin(double(angle)) + sign_of_error(angle) * error);
  *cosine = float(std::cos(double(angle)) + sign_of_error(-angle) * error);
}

// For ctypes: a line for each launch since the last call, with its blocks and its argument's type.
extern "C" __attribute__((visibility("default"))) const char* shim_take_launches() {
  static std::string text;
  text.clear();
  for (const Launch& launch : launches) {
    char* const name = abi::__cxa_demangle(launch.arguments->name(), nullptr, nullptr, nullptr);
    text += std::to_string(launch.blocks) + " " + (name ? name : launch.arguments->name()) + "\n";
    std::free(name);
  }
  launches.clear();
  return text.c_str();
}

int shim::architecture() { return kDevices[current_device].architecture; }

// Tests read this through ctypes.
extern "C" {
__attribute__((visibility("default"))) int shim_allocations = 0;
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return *data = std::malloc(bytes), ++shim_allocations, cudaSuccess;
}
cudaError_t cudaFree(void* data) { return std::free(data), --shim_allocations, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return device == 2 ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int device) {
  const auto& limits = kDevices[device];
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = limits.shared_bytes;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = limits.multiprocessors;
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = limits.architecture / 10;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = limits.architecture % 10;
  return cudaSuccess;
}

cudaError_t shim::allow_shared(const void* kernel, int bytes) {
  allowed_shared[kernel] = bytes;
  return bytes <= kDevices[current_device].shared_bytes ? cudaSuccess
                                                        : cudaErrorInvalidConfiguration;
}

cudaError_t shim::launch(const cudaLaunchConfig_t& config, const void* kernel,
                         const std::type_info& arguments, const std::function<void()>& run) {
  const dim3 grid = gridDim = config.gridDim;
  const unsigned threads = config.blockDim.x;
  const std::size_t shared = config.dynamicSmemBytes;
  if (grid.x == 0 || grid.x > 0x7FFFFFFF || grid.y == 0 || grid.y > 65535 || threads % kWarp ||
      threads > kMostThreads || int(shared) > std::max(48 * 1024, allowed_shared[kernel])) {
    return cudaErrorInvalidConfiguration;
  }
  if (launches.size() < kMostLaunches) launches.push_back({&arguments, grid.x * grid.y});
  prepare_fibers();
  body = &run;
  // In no fixed order, so that a block that needs another's results gets stale ones.
  static std::minstd_rand order;
  const bool backwards = order() >> 8 & 1;
#ifdef SHIM_address
  __asan_poison_memory_region(lv::shared_memory, sizeof lv::shared_memory);
  __asan_unpoison_memory_region(lv::shared_memory, shared);
#endif
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (unsigned x = 0; x < grid.x; ++x) {
      blockIdx.x = backwards ? grid.x - 1 - x : x;
      std::memset(lv::shared_memory, 0xFF, shared);  // NaN, so that reading it unset shows
      run_block(threads);
    }
  }
  return cudaSuccess;
}
