// One Adam step over many tensors in one launch: blockIdx.y picks the tensor.
#include "cuda/launch.cuh"
#include "cuda/operand.cuh"
#include "math/adam.h"

namespace lv {
namespace {

struct Batch {
  static constexpr int kTensors = 48;
  struct {
    void *parameter, *grad, *first, *second;
    Index size;
    double rate;
    const double* schedule;  // this tensor's row
    DType dtype;
  } tensors[kTensors];
};

template <class Stored, class T>
LV_DEVICE void update(const Batch& p) {
  const auto& t = p.tensors[blockIdx.y];
  const T rate = T(t.schedule[0] * t.rate), correction = T(t.schedule[1]);
  for (Index i = Index(blockIdx.x) * kThreads + threadIdx.x; i < t.size;
       i += Index(gridDim.x) * kThreads) {
    T w = T(static_cast<Stored*>(t.parameter)[i]);
    T m = static_cast<T*>(t.first)[i], v = static_cast<T*>(t.second)[i];
    adam(w, T(static_cast<Stored*>(t.grad)[i]), m, v, rate, correction);
    static_cast<Stored*>(t.parameter)[i] = Stored(w);
    static_cast<T*>(t.first)[i] = m, static_cast<T*>(t.second)[i] = v;
  }
}

__global__ void __launch_bounds__(kThreads) adam_step(const __grid_constant__ Batch p) {
  const DType dtype = p.tensors[blockIdx.y].dtype;
  if (dtype == DType::f32) update<float, float>(p);
  if (dtype == DType::f64) update<double, double>(p);
  if (dtype == DType::bf16) update<__nv_bfloat16, float>(p);
  if (dtype == DType::f16) update<__half, float>(p);
}

}  // namespace

void launch(const Adam& p, const Place& place) {
  for (std::size_t first = 0; first < p.parameters.size(); first += Batch::kTensors) {
    const unsigned count =
        unsigned(least<std::size_t>(Batch::kTensors, p.parameters.size() - first));
    Batch batch{};
    Index largest = 0;
    for (std::size_t i = 0, t = first; i < count; ++i, ++t) {
      batch.tensors[i] = {p.parameters[t].data,
                          p.grads[t].data,
                          p.first_moments[t].data,
                          p.second_moments[t].data,
                          p.parameters[t].numel(),
                          p.rates[t],
                          p.schedule.as<double>() + 2 * p.schedule_rows[t],
                          p.parameters[t].dtype};
      largest = std::max(largest, p.parameters[t].numel());
    }
    start(adam_step, dim3(least(blocks_for(largest, 4 * kThreads), 1024u), count), 0, place, batch);
  }
}

}  // namespace lv
