// The elementary functions that math/ builds on, for scalars. Most are CUDA's own.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "math/series.h"
#include "tensor.h"

#define LV_DEVICE __device__ __forceinline__
#ifdef __CUDACC__
#define LV_UNROLL _Pragma("unroll")
#define LV_PRAGMA(text) _Pragma(#text)
#define LV_UNROLL_BY(count) LV_PRAGMA(unroll count)
#define LV_OUT_OF_LINE __device__ __noinline__
#else
#define LV_UNROLL
#define LV_UNROLL_BY(count)
#define LV_OUT_OF_LINE
#endif
#define LV_NO_UNROLL LV_UNROLL_BY(1)

namespace lv {

using std::abs, std::ceil, std::exp, std::floor, std::log, std::log1p, std::sqrt;

template <class V>
using Scalar = V;

template <class V>
LV_DEVICE V splat(V x) {
  return x;
}

template <class V>
LV_DEVICE V exp_unchecked(V x) {
  return exp(x);
}

// For sums in which only the logarithm's absolute error counts: 4e-7, or 3 ulp if that is more.
LV_DEVICE float log_rough(float x) { return __logf(x); }
LV_DEVICE double log_rough(double x) { return log(x); }

// For a divisor that is normal, as its reciprocal is. In float32 it is within 2 ulp, and takes two
// instructions where a division, even with -prec-div=false, first scales its arguments.
LV_DEVICE float quotient(float dividend, float divisor) {
  float reciprocal;
#ifdef __CUDACC__
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(divisor));
#else
  reciprocal = shim::reciprocal(divisor);
#endif
  return dividend * reciprocal;
}
LV_DEVICE double quotient(double dividend, double divisor) { return dividend / divisor; }

// For positive, finite, normal x.
LV_DEVICE Binary<float> binary_parts(float x) {
  constexpr unsigned kRootHalf = 0x3F3504F3, kSignAndExponent = 0xFF800000;
  const unsigned exponent = (__float_as_uint(x) - kRootHalf) & kSignAndExponent;
  return {__uint_as_float(__float_as_uint(x) - exponent) - 1, float(int(exponent) >> 23)};
}
LV_DEVICE Binary<double> binary_parts(double x) {
  int exponent;
  frexp(x * 0.7071067811865476, &exponent);
  return {ldexp(x, -exponent) - 1, double(exponent)};
}

// As on the CPU, these two leave out the library's special cases: half of its instructions.
template <int count>
LV_DEVICE float log1p_series(float f) {
  return f - log1p_deficit<float, count>(f, quotient(f, 2 + f));
}

// For 0 <= x <= 1.
LV_DEVICE float log1p_unit(float x) { return log1p_series<7>(x); }
LV_DEVICE double log1p_unit(double x) { return log1p(x); }

// For positive, finite, normal x.
LV_DEVICE float log_unchecked(float x) {
  const Binary<float> parts = binary_parts(x);
  return parts.exponent * 0.6931471805599453f + log1p_series<4>(parts.fraction);
}
LV_DEVICE double log_unchecked(double x) { return log(x); }

LV_DEVICE void sincos_turns(float turns, float& sine, float& cosine) {
  sincospif(2 * turns, &sine, &cosine);
}
LV_DEVICE void sincos_turns(double turns, double& sine, double& cosine) {
  sincospi(2 * turns, &sine, &cosine);
}

// An angle from 0 to 1 turn, whose sine and cosine may be off by 1e-6.
struct RoughTurns {
  float turns;
};
LV_DEVICE void sincos_turns(RoughTurns angle, float& sine, float& cosine) {
  // The hardware is most accurate between -pi and pi, which is half a turn back.
  __sincosf(6.2831853071795865f * (angle.turns - 0.5f), &sine, &cosine);
  sine = -sine, cosine = -cosine;
}

// By way of turns, because sincos keeps a table on the stack for the sake of huge angles.
template <class T>
LV_DEVICE void sincos_radians(T angle, T& sine, T& cosine) {
  sincos_turns(angle * T(0.15915494309189535), sine, cosine);
}

LV_DEVICE void multiply_wide(std::uint32_t a, std::uint32_t b, std::uint32_t& high,
                             std::uint32_t& low) {
  high = __umulhi(a, b), low = a * b;
}

LV_DEVICE float to_float(std::uint32_t word) { return float(word); }

}  // namespace lv
