// Power series, with their coefficients worked out at compile time for either precision.
#pragma once

#include "tensor.h"

namespace lv {

template <class T>
LV_INLINE constexpr int terms(int in_float, int in_double) {
  return sizeof(T) == 4 ? in_float : in_double;
}

LV_INLINE constexpr double factorial(int n) {
  double product = 1;
  for (int i = 2; i <= n; ++i) product *= i;
  return product;
}

// B(2), B(4), ...
LV_INLINE constexpr double bernoulli_number(int i) {
  constexpr double values[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
  return values[i];
}

struct ExpTail {  // (e^x - 1 - x) / x^2
  static LV_INLINE constexpr double at(int i) { return 1 / factorial(i + 2); }
};
struct AtanhTail {  // (atanh(x) - x) / x^3, in x^2
  static LV_INLINE constexpr double at(int i) { return 1. / (2 * i + 3); }
};
struct Sine {  // sin(x) / x, in x^2
  static LV_INLINE constexpr double at(int i) { return (i % 2 ? -1 : 1) / factorial(2 * i + 1); }
};
struct Cosine {  // in x^2
  static LV_INLINE constexpr double at(int i) { return (i % 2 ? -1 : 1) / factorial(2 * i); }
};
struct StirlingGamma {  // x times the correction to lgamma(x), in 1 / x^2
  static LV_INLINE constexpr double at(int i) {
    return bernoulli_number(i) / ((2 * i + 2) * (2 * i + 1));
  }
};
struct StirlingDigamma {  // -x^2 times the correction to digamma(x), in 1 / x^2
  static LV_INLINE constexpr double at(int i) { return bernoulli_number(i) / (2 * i + 2); }
};

// Terms i, i + step, ... below `count`, as a polynomial in x, by Horner's rule.
template <class T, class Series, int count, int i = 0, int step = 1, class V>
LV_INLINE V polynomial(V x) {
  constexpr T coefficient = T(Series::at(i));
  if constexpr (i + step >= count) {
    return coefficient - V{};
  } else {
    return polynomial<T, Series, count, i + step, step>(x) * x + coefficient;
  }
}

// f - log(1 + f), given s = f / (2 + f): the logarithm is 2 atanh(s).
template <class T, int count, class V>
LV_INLINE V log1p_deficit(V f, V s) {
  const V s2 = s * s;
  return s * (f - T(2) * s2 * polynomial<T, AtanhTail, count>(s2));
}

// A positive number as (1 + fraction) 2^exponent, with 1 + fraction between the roots of 1/2 and 2.
template <class V>
struct Binary {
  V fraction, exponent;
};

}  // namespace lv
