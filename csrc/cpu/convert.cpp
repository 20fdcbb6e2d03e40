#include "cpu/convert.h"

#include <algorithm>

#include "cpu/half.h"
#include "cpu/simd.h"

namespace lv {
namespace {

struct Bool {
  std::uint8_t byte;

  explicit Bool(float x) : byte(x != 0) {}
  operator float() const { return float(int(byte)); }
};

template <class To, class From>
LV_INLINE void convert_dense(To* __restrict to, const From* __restrict from, Index n) {
  Index i = 0;
  if constexpr (std::is_same_v<To, From>) {
    for (; i + kLanes<To> <= n; i += kLanes<To>) store(to + i, load(from + i));
    if (i < n) store_first(to + i, load_first(from + i, int(n - i)), int(n - i));
    return;
  }
#ifdef __F16C__
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, Float16>) {
    for (; i + 8 <= n; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
  } else if constexpr (std::is_same_v<To, Float16> && std::is_same_v<From, float>) {
    for (; i + 8 <= n; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
  }
#endif
  for (; i < n; ++i) to[i] = To(from[i]);
}

// Calls run(pointer, done, count) for each range of the view's innermost axis.
template <class Stored, class Run>
LV_INLINE void walk(const View& view, Index start, Index n, Run run) {
  Stored* data = static_cast<Stored*>(view.data);
  if (view.ndim == 1) return run(data + start * view.stride[0], 0, n);
  Index position[kMaxDims], at = 0;
  for (int d = 0; d < view.ndim; ++d) {
    position[d] = start % view.size[d];
    start /= view.size[d];
    if (d > 0) at += position[d] * view.stride[d];
  }
  for (Index done = 0, skip = position[0]; done < n; skip = 0) {
    const Index count = least(n - done, view.size[0] - skip);
    run(data + at + skip * view.stride[0], done, count);
    done += count;
    for (int d = 1; d < view.ndim; ++d) {
      at += view.stride[d];
      if (++position[d] < view.size[d]) break;
      at -= position[d] * view.stride[d];
      position[d] = 0;
    }
  }
}

// Calls body with a null pointer to the dtype's element type.
template <class Body>
void with_stored_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::f32:
      return body(static_cast<float*>(nullptr));
    case DType::f64:
      return body(static_cast<double*>(nullptr));
    case DType::bf16:
      return body(static_cast<BFloat16*>(nullptr));
    case DType::f16:
      return body(static_cast<Float16*>(nullptr));
    case DType::boolean:
      return body(static_cast<Bool*>(nullptr));
    case DType::u8:
      return body(static_cast<std::uint8_t*>(nullptr));
    case DType::i8:
      return body(static_cast<std::int8_t*>(nullptr));
    case DType::i16:
      return body(static_cast<std::int16_t*>(nullptr));
    case DType::i32:
      return body(static_cast<std::int32_t*>(nullptr));
    case DType::i64:
      return body(static_cast<std::int64_t*>(nullptr));
  }
}

}  // namespace

template <class T>
void read(const View& view, Index start, Index n, T* to) {
  if (n == 0) return;
  with_stored_type(view.dtype, [&](auto* tag) {
    using Stored = std::remove_pointer_t<decltype(tag)>;
    const Index step = view.stride[0];
    walk<Stored>(view, start, n, [&](const Stored* from, Index done, Index count) LV_LAMBDA {
      if (step == 1) {
        convert_dense(to + done, from, count);
      } else if (step == 0) {
        std::fill_n(to + done, count, T(*from));
      } else {
        for (Index i = 0; i < count; ++i) to[done + i] = T(from[i * step]);
      }
    });
  });
}

template <class T>
void write(const View& view, Index start, Index n, const T* from) {
  if (n == 0) return;
  with_stored_type(view.dtype, [&](auto* tag) {
    using Stored = std::remove_pointer_t<decltype(tag)>;
    const Index step = view.stride[0];
    walk<Stored>(view, start, n, [&](Stored* to, Index done, Index count) LV_LAMBDA {
      if (step == 1) return convert_dense(to, from + done, count);
      for (Index i = 0; i < count; ++i) to[i * step] = Stored(from[done + i]);
    });
  });
}

template void read(const View&, Index, Index, float*);
template void read(const View&, Index, Index, double*);
template void write(const View&, Index, Index, const float*);
template void write(const View&, Index, Index, const double*);

}  // namespace lv
