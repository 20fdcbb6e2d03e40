// Normal noise as a function of (seed, draw, element index) alone.
//
// Philox4x32-10 (Salmon et al. 2011) is keyed by the seed. Counter (index / 4, draw, 0), the first
// taking two words, gives four words, which Box-Muller turns pairwise into elements index .. + 3.
#pragma once

#include "primitives.h"

namespace lv {

// W is a 32-bit word or a vector of them.
template <class W>
LV_DEVICE void philox(W (&x)[4], std::uint64_t seed) {
  auto key0 = std::uint32_t(seed), key1 = std::uint32_t(seed >> 32);
  LV_UNROLL
  for (int round = 0; round < 10; ++round) {
    W high0, low0, high1, low1;
    multiply_wide(x[0], 0xD2511F53u, high0, low0);
    multiply_wide(x[2], 0xCD9E8D57u, high1, low1);
    x[0] = high1 ^ x[1] ^ key0;
    x[1] = low1;
    x[2] = high0 ^ x[3] ^ key1;
    x[3] = low0;
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
}

// The uniforms are float32 in every precision, so that all dtypes see one stream. The smallest is
// 2^-32, which bounds the noise at 6.66.
template <class W>
LV_DEVICE auto radius_uniform(W word) {
  return (to_float(word >> 1) + 0.5f) * 0x1p-31f;
}
template <class W>
LV_DEVICE auto angle_uniform(W word) {
  return to_float(word >> 8) * 0x1p-24f;
}

template <class V, class Angle>
LV_DEVICE void box_muller(V radius, Angle angle, V& first, V& second) {
  const V length = sqrt(Scalar<V>(-2) * log_unchecked(radius));
  sincos_turns(angle, second, first);
  first *= length;
  second *= length;
}

}  // namespace lv
