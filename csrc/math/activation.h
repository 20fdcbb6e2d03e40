// Activations and their backward rules.
#pragma once

#include "kernels.h"
#include "math/special.h"

namespace lv {

template <class V>
struct Activated {
  V value;
  V for_backward;  // what the backward rule needs
};

template <class V>
LV_DEVICE Activated<V> activate(Activation activation, V x, Scalar<V> slope) {
  using T = Scalar<V>;
  V y = x;
  if (activation == Activation::relu) {
    y = x < T(0) ? V{} : x;
  } else if (activation == Activation::leaky_relu) {
    y = x > T(0) ? x : x * slope;
  } else if (activation == Activation::tanh) {
    const V v = T(-2) * abs(x), m = exp_parts(v, exp(v)).minus_one;
    y = (x < T(0) ? m : -m) / (m + T(2));
  } else if (activation != Activation::identity) {
    y = T(1) / (T(1) + exp(-x));
    if (activation == Activation::silu) return {x * y, y + x * y * (T(1) - y)};
  }
  return {y, y};
}

template <class V>
LV_DEVICE V activate_backward(Activation activation, V grad, V for_backward, Scalar<V> slope) {
  using T = Scalar<V>;
  switch (activation) {
    case Activation::relu:
      return for_backward <= T(0) ? V{} : grad;
    case Activation::leaky_relu:
      return for_backward > T(0) ? grad : grad * slope;
    case Activation::silu:
      return grad * for_backward;
    case Activation::tanh:
      return grad * (T(1) - for_backward * for_backward);
    case Activation::sigmoid:
      return grad * for_backward * (T(1) - for_backward);
    default:
      return grad;
  }
}

template <class V>
struct Sloped {
  V value, slope;
};

// The activation and its derivative.
template <class V>
LV_DEVICE Sloped<V> activate_with_slope(Activation activation, V x, Scalar<V> leaky_slope) {
  const Activated<V> y = activate(activation, x, leaky_slope);
  return {y.value, activate_backward(activation, splat<V>(1), y.for_backward, leaky_slope)};
}

}  // namespace lv
