// The elementary functions that math/ builds on, for vectors.
//
// They are inlined series rather than calls to libmvec: a call spills every vector register, and
// libmvec goes scalar on saturated arguments and exists only in glibc. tests/native holds their
// ulp tests.
#pragma once

#include <limits>

#include "cpu/simd.h"
#include "math/series.h"

#define LV_DEVICE LV_INLINE

namespace lv {

template <class V>
using Bits = Vec<std::conditional_t<sizeof(Scalar<V>) == 4, std::uint32_t, std::uint64_t>>;
template <class T>
constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
template <class T>
constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;
// Adding this rounds to an integer, and leaves that integer in the low bits.
template <class T>
constexpr T kRounder = T(3ull << (kMantissa<T> - 1));
// ln 2 in two parts; a product of the first with an exponent is exact.
template <class T>
constexpr T kLn2High = sizeof(T) == 4 ? 0.693359375 : 0.6931471803691238;
template <class T>
constexpr T kLn2Low = sizeof(T) == 4 ? -2.1219444005469057e-4 : 1.9082149292705877e-10;

template <class V>
LV_INLINE V abs(V x) {
  return V(Bits<V>(x) & ~Bits<V>(-V{}));
}

template <class V>
LV_INLINE V sqrt(V x) {
#ifdef LV_X86
  if constexpr (sizeof(Scalar<V>) == 4) {
    return LV_X86(sqrt_ps)(x);
  } else {
    return LV_X86(sqrt_pd)(x);
  }
#else
  for (int i = 0; i < kLanes<Scalar<V>>; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}

// x, clamped to +-limit. A NaN stays.
template <class V>
LV_INLINE V within(V x, V limit) {
#ifdef LV_X86
  if constexpr (sizeof(Scalar<V>) == 4) {
    return LV_X86(max_ps)(-limit, LV_X86(min_ps)(limit, x));
  } else {
    return LV_X86(max_pd)(-limit, LV_X86(min_pd)(limit, x));
  }
#else
  return limit < x ? limit : -limit > x ? -limit : x;
#endif
}

template <bool kIsNormal, class V>
LV_INLINE V exp_series(V x) {
  using T = Scalar<V>;
  constexpr T kOffset = kRounder<T> + (kIsNormal ? 1 : 2) * kExponentBias<T>;
  const V rounded = x * T(1.4426950408889634) + kOffset, n = rounded - kOffset;
  const V r = x - n * kLn2High<T> - n * kLn2Low<T>;
  // Even and odd terms apart: the chain's length, more than its work, sets the time.
  constexpr int kTerms = terms<T>(6, 12);
  const V r2 = r * r, even = polynomial<T, ExpTail, kTerms, 0, 2>(r2);
  const V y = (polynomial<T, ExpTail, kTerms, 1, 2>(r2) * r + even) * r2 + r + T(1);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) {
    return _mm512_scalef_ps(y, n);
  } else {
    return _mm512_scalef_pd(y, n);
  }
#else
  if constexpr (kIsNormal) return y * V(Bits<V>(rounded) << kMantissa<T>);
  // 2^n as two factors, so that the result overflows and underflows as a product would.
  const Bits<V> half = Bits<V>(rounded) >> 1 << kMantissa<T>;
  return y * V(half) * V((Bits<V>(rounded) << kMantissa<T>)-half);
#endif
}

template <class V>
LV_INLINE V exp(V x) {
  return exp_series<false>(within(x, splat<V>(sizeof(Scalar<V>) == 4 ? 110 : 760)));
}

// For x whose exponential is a normal number. A NaN stays.
template <class V>
LV_INLINE V exp_unchecked(V x) {
  return exp_series<true>(x);
}

// For a divisor that is normal, as its reciprocal is. A GPU has a quicker way to these.
template <class V>
LV_INLINE V quotient(V dividend, V divisor) {
  return dividend / divisor;
}

// log(1 + f), arranged so that the leading term, f, is exact.
template <int count, class V>
LV_INLINE V log1p_series(V f) {
  using T = Scalar<V>;
  return f - log1p_deficit<T, count>(f, f / (T(2) + f));
}

// For 0 <= x <= 1.
template <class V>
LV_INLINE V log1p_unit(V x) {
  return log1p_series<terms<Scalar<V>>(7, 16)>(x);
}

// This and the next are for positive, finite, normal x.
template <class V>
LV_INLINE Binary<V> binary_parts(V x) {
  using T = Scalar<V>;
  const Bits<V> root_half = Bits<V>(splat<V>(T(0.7071067811865476))), one = Bits<V>(splat<V>(1));
  const Bits<V> exponent = (Bits<V>(x) + (one - root_half)) >> kMantissa<T>;
  return {V(Bits<V>(x) - (exponent << kMantissa<T>)+one) - T(1),
          V(exponent + Bits<V>(splat<V>(kRounder<T>))) - (kRounder<T> + kExponentBias<T>)};
}

template <class V>
LV_INLINE V log_unchecked(V x) {
  using T = Scalar<V>;
  const auto [f, n] = binary_parts(x);
  return n * kLn2High<T> + (log1p_series<terms<T>(4, 10)>(f) + n * kLn2Low<T>);
}

// Denormals count as zero.
template <class V>
LV_INLINE V log(V x) {
  using T = Scalar<V>;
  V y = x < T(INFINITY) ? log_unchecked(x) : x;
  y = x < std::numeric_limits<T>::min() ? splat<V>(-T(INFINITY)) : y;
  return x < T(0) ? splat<V>(T(NAN)) : y;
}

// For sums in which only the logarithm's absolute error counts. A GPU has a quicker way to it.
template <class V>
LV_INLINE V log_rough(V x) {
  return log(x);
}

// The sine and cosine of 2 pi turns.
template <class V>
LV_INLINE void sincos_turns(V turns, V& sine, V& cosine) {
  using T = Scalar<V>;
  constexpr int kSign = 8 * sizeof(T) - 1;
  const V rounded = T(4) * turns + kRounder<T>;
  const V x = (T(4) * turns - (rounded - kRounder<T>)) * T(1.5707963267948966);
  const V s = x * polynomial<T, Sine, terms<T>(5, 9)>(x * x);
  const V c = polynomial<T, Cosine, terms<T>(5, 9)>(x * x);
  const Bits<V> quadrant = Bits<V>(rounded);
  const auto odd = (quadrant & 1) != 0;
  sine = V(Bits<V>(odd ? c : s) ^ (quadrant >> 1 << kSign));
  cosine = V(Bits<V>(odd ? s : c) ^ ((quadrant + 1) >> 1 << kSign));
}

using Words = Vec<std::uint32_t>;

struct Alternate {  // even lanes from one vector, and odd ones from another
  static constexpr int at(int i) { return i + i % 2 * kLanes<float>; }
};

LV_INLINE void multiply_wide(Words a, std::uint32_t b, Words& high, Words& low) {
  low = a * b;
#ifdef LV_X86
  using Pairs = Vec<std::uint64_t>;
  using Raw = Vec<long long>;
  const Raw factor = Raw(splat<Pairs>(b));
  const Pairs even = Pairs(LV_X86(mul_epu32)(Raw(a), factor));
  const Pairs odd = Pairs(LV_X86(mul_epu32)(Raw(Pairs(a) >> 32), factor));
  high = shuffle<Alternate>(Words(even >> 32), Words(odd),
                            std::make_integer_sequence<int, kLanes<float>>{});
#else
  high = Words{};
  for (int i = 0; i < kLanes<float>; ++i) high[i] = std::uint32_t(std::uint64_t(a[i]) * b >> 32);
#endif
}

// For words below 2^31.
LV_INLINE Vec<float> to_float(Words word) {
  return __builtin_convertvector(Vec<std::int32_t>(word), Vec<float>);
}

template <class T>
LV_INLINE void sincos_radians(T angle, T& sine, T& cosine) {
  sine = std::sin(angle), cosine = std::cos(angle);
}

}  // namespace lv
