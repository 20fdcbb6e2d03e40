// Vectors of the instruction set that this file is compiled for. The compiler's vector extensions
// do most of it, so the portable build is SSE2 or NEON.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "tensor.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#define LV_UNROLL _Pragma("GCC unroll 32")
#define LV_LAMBDA __attribute__((always_inline))

namespace lv {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#define LV_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#define LV_X86(name) _mm256_##name
#else
constexpr int kVectorBytes = 16;
#ifdef __SSE2__
#define LV_X86(name) _mm_##name
#endif
#endif

template <class T, int bytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(bytes)));
  typedef T unaligned __attribute__((vector_size(bytes), aligned(1), may_alias));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class V>
using Scalar = std::decay_t<decltype(std::declval<V>()[0])>;

template <class V>
LV_INLINE V splat(Scalar<V> x) {
  return x - V{};
}
template <class T>
LV_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}
template <class T>
LV_INLINE void store(T* to, Vec<T> v) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = v;
}

// 0, 1, 2, ...
template <class T>
LV_INLINE Vec<T> lane_numbers() {
  Vec<T> v{};
  LV_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) v[i] = T(i);
  return v;
}

// The first n lanes, 0 <= n <= kLanes, touching no memory beyond them. The others load as zero.
template <class T>
LV_INLINE Vec<T> load_first(const T* from, int n) {
  if (__builtin_constant_p(n) && n == kLanes<T>) return load(from);
  [[maybe_unused]] const int words = n * int(sizeof(T) / 4);
#if defined(__AVX512F__)
  return Vec<T>(_mm512_maskz_loadu_epi32(__mmask16((1u << words) - 1), from));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(from),
                                   __m256i(lane_numbers<int>() < words)));
#else
  if (n == kLanes<T>) return load(from);
  Vec<T> v{};
  for (int i = 0; i < n; ++i) v[i] = from[i];
  return v;
#endif
}
template <int bytes, class T, class V>
LV_INLINE void store_by_halves(T* to, V v, int n) {
  if constexpr (bytes == sizeof(T)) {
    if (n & 1) *to = v[0];
  } else {
    constexpr int lanes = bytes / sizeof(T);
    typename VectorOf<T, bytes>::type halves[2];
    std::memcpy(halves, &v, sizeof v);
    auto rest = halves[0];
    if (n & lanes) std::memcpy(to, &rest, bytes), to += lanes, rest = halves[1];
    store_by_halves<bytes / 2>(to, rest, n);
  }
}
template <class T>
LV_INLINE void store_first(T* to, Vec<T> v, int n) {
  if (n == kLanes<T>) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(to, __mmask16((1u << (n * sizeof(T) / 4)) - 1), __m512i(v));
#else
  // In halves, quarters and so on: a masked store takes tens of cycles on AMD's AVX2 processors.
  store_by_halves<kVectorBytes / 2>(to, v, n);
#endif
}

// Lane i of the result is lane Pick::at(i) of a and b laid end to end.
template <class Pick, class V, int... i>
LV_INLINE V shuffle(V a, V b, std::integer_sequence<int, i...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(i)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::at(i)...});
#endif
}

// Within each `span` lanes, interleaves the lower (half = 0) or upper halves of two vectors.
template <int lanes, int span, int half>
struct Zip {
  static constexpr int at(int i) {
    return i / span * span + half * span / 2 + i % span / 2 + i % 2 * lanes;
  }
};
// The lower (half = 0) or upper halves of two vectors.
template <int lanes, int half>
struct Join {
  static constexpr int at(int i) { return i + (half + i / (lanes / 2)) * (lanes / 2); }
};

// Lane j of v[i] moves to position j * n + i of the n vectors laid end to end: with n = kLanes,
// a transpose. AVX2 zips the halves of a vector separately, so they are joined at the end.
template <class V, int n>
LV_INLINE void interleave(V (&v)[n]) {
  constexpr int lanes = kLanes<Scalar<V>>, span = kVectorBytes == 32 ? lanes / 2 : lanes;
  constexpr int group = span < lanes ? span : n;
  constexpr auto each = std::make_integer_sequence<int, lanes>{};
  V next[n];
  const auto advance = [&]() LV_LAMBDA {
    LV_UNROLL
    for (int i = 0; i < n; ++i) v[i] = next[i];
  };
  LV_UNROLL
  for (int round = 1; round < group; round *= 2) {
    LV_UNROLL
    for (int i = 0; i < n; i += 2) {
      const int from = i / group * group + i % group / 2;
      next[i] = shuffle<Zip<lanes, span, 0>>(v[from], v[from + group / 2], each);
      next[i + 1] = shuffle<Zip<lanes, span, 1>>(v[from], v[from + group / 2], each);
    }
    advance();
  }
  if constexpr (span < lanes) {
    constexpr int groups = n / group;
    LV_UNROLL
    for (int i = 0; i < n; i += 2) {
      const V a = v[i % groups * group + i / groups];
      const V b = v[(i + 1) % groups * group + (i + 1) / groups];
      next[i / 2] = shuffle<Join<lanes, 0>>(a, b, each);
      next[(n + i) / 2] = shuffle<Join<lanes, 1>>(a, b, each);
    }
    advance();
  }
}

template <class V>
LV_INLINE Scalar<V> sum_lanes(V v) {
  if constexpr (sizeof(V) == 2 * sizeof(Scalar<V>)) {
    return v[0] + v[1];
  } else {
    typename VectorOf<Scalar<V>, sizeof(V) / 2>::type halves[2];
    std::memcpy(halves, &v, sizeof v);
    return sum_lanes(halves[0] + halves[1]);
  }
}

// The sum of x[0, n).
template <class T>
LV_INLINE T sum_of(const T* x, Index n) {
  Vec<T> even{}, odd{};
  Index i = 0;
  for (; i + 2 * kLanes<T> <= n; i += 2 * kLanes<T>) {
    even += load(x + i);
    odd += load(x + i + kLanes<T>);
  }
  for (; i < n; i += kLanes<T>) even += load_first(x + i, int(least<Index>(n - i, kLanes<T>)));
  return sum_lanes(even + odd);
}

}  // namespace lv
