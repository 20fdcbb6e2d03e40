// The guidance's forward kernel runs on the step's engine, and leaves the gradients in `saved`.
// This backward kernel only scales them.
#include "cuda/launch.cuh"
#include "cuda/operand.cuh"
#include "math/guidance_loss.h"

namespace lv {
namespace {

constexpr int kMostGradients = 32;  // in one launch

// blockIdx.y picks the gradient.
template <class T>
struct Scaling {
  const T *saved, *grad_loss, *grad_excitation, *grad_inhibition;
  T excitation_weight, reversal;
  struct {
    void* data;
    DType dtype;
    int number;  // among GuidanceLossBackward::grads
    Index from, size;
  } grads[kMostGradients];
};

template <class T>
__global__ void __launch_bounds__(kThreads) scale_gradients(const __grid_constant__ Scaling<T> p) {
  const auto upstream = [](const T* grad) { return grad ? *grad : T(0); };
  const GuidanceFactors<T> factors(upstream(p.grad_loss), upstream(p.grad_excitation),
                                   upstream(p.grad_inhibition), p.excitation_weight, p.reversal);
  const auto& grad = p.grads[blockIdx.y];
  for (Index i = Index(blockIdx.x) * kThreads + threadIdx.x; i < grad.size;
       i += Index(gridDim.x) * kThreads) {
    const T own = factors.of(grad.number) * p.saved[grad.from + i];
    write(grad.data, grad.dtype, i, grad.number == 0 ? own + factors.excited * p.saved[i] : own);
  }
}

template <class T>
void backward(const GuidanceLossBackward& p, const Place& place) {
  Scaling<T> scaling{p.saved.as<T>(),
                     p.grad_loss.as<T>(),
                     p.grad_excitation.as<T>(),
                     p.grad_inhibition.as<T>(),
                     T(p.excitation_weight),
                     T(p.reversal),
                     {}};
  const int count = p.grads.size();
  Index from = p.grads[0].numel();
  for (int first = 0; first < count; first += kMostGradients) {
    const int end = least(first + kMostGradients, count);
    Index largest = 0;
    for (int g = first; g < end; from += p.grads[g++].numel()) {
      scaling.grads[g - first] = {p.grads[g].data, p.grads[g].dtype, g, from, p.grads[g].numel()};
      largest = std::max(largest, p.grads[g].numel());
    }
    start(scale_gradients<T>,
          dim3(least(blocks_for(largest, kThreads), 1024u), unsigned(end - first)), 0, place,
          scaling);
  }
}

}  // namespace

void launch(const GuidanceLossBackward& p, const Place& place) {
  (p.saved.is_double() ? backward<double> : backward<float>)(p, place);
}

}  // namespace lv
