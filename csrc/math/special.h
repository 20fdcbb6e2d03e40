// Special functions. Here and in the rest of math/, V is a scalar on a GPU and a SIMD vector on a
// CPU, so choices are made with ?: alone. The back end's primitives.h supplies exp, log and so on.
#pragma once

#include "math/series.h"
#include "primitives.h"

namespace lv {

template <class V>
struct ExpParts {
  V minus_one;  // e^v - 1
  V excess;     // e^v - 1 - v
};

// Both differences cancel near v = 0, where a series takes over from `exp_v`.
template <class V>
LV_DEVICE ExpParts<V> exp_parts(V v, V exp_v) {
  using T = Scalar<V>;
  const V series = v * v * polynomial<T, ExpTail, terms<T>(9, 18)>(v);
  const auto small = abs(v) < T(1);
  return {small ? v + series : exp_v - T(1), small ? series : exp_v - T(1) - v};
}

template <class V>
struct Logistic {
  V rising, falling;  // sigmoid(x), sigmoid(-x)
  V tail;             // softplus(-|x|)
};

template <class V>
LV_DEVICE Logistic<V> logistic(V x) {
  using T = Scalar<V>;
  const V e = exp(-abs(x)), large = quotient(splat<V>(1), T(1) + e), small = e * large;
  return {x < T(0) ? small : large, x < T(0) ? large : small, log1p_unit(e)};
}

template <class V>
struct LogRatio {
  V value;
  V exponent;  // the ratio's; 0 where it is near 1
  V deficit;   // ratio - 1 - value, only where the exponent is 0
};

// The logarithm of a positive, normal ratio. Near 1 it is taken from `excess`, which is ratio - 1
// as the caller can work it out without cancellation.
template <class V>
LV_DEVICE LogRatio<V> log_ratio(V ratio, V excess) {
  using T = Scalar<V>;
  const Binary<V> parts = binary_parts(ratio);
  const V f = parts.exponent == T(0) ? excess : parts.fraction;
  const V deficit = log1p_deficit<T, terms<T>(4, 10)>(f, quotient(f, T(2) + f));
  return {parts.exponent * T(0.6931471805599453) + (f - deficit), parts.exponent, deficit};
}

// Stirling's series is summed at an argument that is larger by this much.
template <class T>
constexpr int kStirlingShift = terms<T>(4, 10);

// The gamma function of x >= 0 without its leading terms, which the caller combines with others
// before they grow large:
//   lgamma(x + 1)  = (x + 1/2) log(shifted) - x + gamma_rest - log(product)
//   digamma(x + 1) = log(shifted) + digamma_rest
template <class V>
struct Stirling {
  V shifted, inverse;  // x + kStirlingShift, and 1 over that
  V product;           // in (0, 1]
  V gamma_rest, digamma_rest;
};

template <class V>
LV_DEVICE Stirling<V> stirling(V x) {
  using T = Scalar<V>;
  constexpr int kShift = kStirlingShift<T>, kTerms = terms<T>(3, 7);
  constexpr T kOffset = 0.9189385332046728 - kShift;  // log(2 pi) / 2 is the first term
  const V shifted = x + T(kShift), w = quotient(splat<V>(1), shifted);
  V product = (x + T(1)) * w, derivative = splat<V>(1);
  LV_UNROLL
  for (int j = 2; j < kShift; ++j) {
    const V factor = (x + T(j)) * w;
    derivative = derivative * factor + product;
    product *= factor;
  }
  const V series = T(0.5) + w * polynomial<T, StirlingDigamma, kTerms>(w * w);
  return {shifted, w, product, kOffset + w * polynomial<T, StirlingGamma, kTerms>(w * w),
          -w * (series + quotient(derivative, product))};
}

}  // namespace lv
