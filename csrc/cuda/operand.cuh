// Reading and writing tensors of any dtype and strides, an element or four at a time. The dtype is
// a run-time branch that a whole warp takes alike, so kernels are compiled for float and double
// only.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "primitives.h"

namespace lv {

// Calls body with a value of the type that holds the dtype.
template <class Body>
LV_DEVICE auto with_stored_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::f32:
      return body(float{});
    case DType::f64:
      return body(double{});
    case DType::bf16:
      return body(__nv_bfloat16{});
    case DType::f16:
      return body(__half{});
    case DType::i8:
      return body(std::int8_t{});
    case DType::i16:
      return body(std::int16_t{});
    case DType::i32:
      return body(std::int32_t{});
    case DType::i64:
      return body(std::int64_t{});
    default:
      return body(std::uint8_t{});
  }
}

template <class T, class Stored>
LV_DEVICE T widen(Stored value) {
  if constexpr (std::is_arithmetic_v<Stored>) {
    return T(value);
  } else {
    return T(float(value));
  }
}

// Out of line: only odd layouts and label tensors come here.
template <class T>
LV_OUT_OF_LINE T read_any(const View& view, Index flat) {
  const Index at = view.offset(flat);
  return with_stored_type(view.dtype, [&](auto stored) {
    return widen<T>(static_cast<const decltype(stored)*>(view.data)[at]);
  });
}

template <class T>
LV_DEVICE T read(const View& view, Index flat) {
  if (view.dtype == dtype_of<T> && view.contiguous()) return static_cast<const T*>(view.data)[flat];
  return read_any<T>(view, flat);
}

// To a contiguous floating-point tensor.
template <class T>
LV_DEVICE void write(void* data, DType dtype, Index at, T value) {
  if (dtype == DType::f32) static_cast<float*>(data)[at] = float(value);
  if (dtype == DType::f64) static_cast<double*>(data)[at] = double(value);
  if (dtype == DType::bf16) static_cast<__nv_bfloat16*>(data)[at] = __nv_bfloat16(float(value));
  if (dtype == DType::f16) static_cast<__half*>(data)[at] = __half(float(value));
}

// A few adjacent elements that one thread takes together.
template <class T, int kCount>
struct alignas(least<int>(kCount * sizeof(T), 16)) Run {
  T at[kCount];

  static LV_DEVICE Run filled(T value) {
    Run run;
    LV_UNROLL
    for (int i = 0; i < kCount; ++i) run.at[i] = value;
    return run;
  }
  LV_DEVICE void operator+=(const Run other) {
    LV_UNROLL
    for (int i = 0; i < kCount; ++i) at[i] += other.at[i];
  }
};

template <class T>
using Quad = Run<T, 4>;

// A quad as plain words, which the compiler keeps in one load or store and in few registers.
template <class Stored>
using QuadWords = Run<std::uint32_t, sizeof(Stored)>;

template <class T, class Stored>
LV_DEVICE Quad<T> widen_quad(const void* words) {
  Quad<Stored> narrow;
  memcpy(static_cast<void*>(&narrow), words, sizeof narrow);
  return {{widen<T>(narrow.at[0]), widen<T>(narrow.at[1]), widen<T>(narrow.at[2]),
           widen<T>(narrow.at[3])}};
}

// To an aligned quad of floats or halves.
template <class Stored, class T>
LV_DEVICE void store_quad(Stored* to, Quad<T> v) {
  const Quad<Stored> values{{Stored(float(v.at[0])), Stored(float(v.at[1])), Stored(float(v.at[2])),
                             Stored(float(v.at[3]))}};
  QuadWords<Stored> words;
  memcpy(&words, &values, sizeof words);
  *reinterpret_cast<QuadWords<Stored>*>(to) = words;
}

// Elements first + low up to first + high, of the four from `first`.
struct Span {
  Index first;
  int low, high;

  LV_DEVICE bool has(int i) const { return i >= low && i < high; }
  LV_DEVICE bool whole() const { return low == 0 && high == 4 && first % 4 == 0; }
  LV_DEVICE Span moved(Index by) const { return {first + by, low, high}; }
};

// A quad as it came from memory. Decoding waits for the load, so a kernel fetches all its inputs
// before it decodes any.
template <class T>
struct Fetched {
  Quad<T> bits;
  DType dtype;

  LV_DEVICE Quad<T> decode() const {
    if (dtype == DType::bf16) return widen_quad<T, __nv_bfloat16>(&bits);
    if (dtype == DType::f16) return widen_quad<T, __half>(&bits);
    return dtype == DType::u8 ? widen_quad<T, std::uint8_t>(&bits) : bits;
  }
};

template <class T>
class Operand {
 public:
  explicit Operand(const View& view) : view_(view) {
    const int size = item_size(view.dtype);
    const bool packs = view.dtype == dtype_of<T> || view.dtype == DType::bf16 ||
                       view.dtype == DType::f16 || view.dtype == DType::u8 ||
                       view.dtype == DType::boolean;
    const bool unbroken = view.ndim == 1 || view.size[0] % 4 == 0;
    repeats_ = unbroken && view.stride[0] == 0;
    packed_ = unbroken && packs && view.stride[0] == 1 &&
              reinterpret_cast<std::uintptr_t>(view.data) % least(4 * size, 16) == 0;
    for (int d = 1; d < view.ndim; ++d) packed_ = packed_ && view.stride[d] % 4 == 0;
  }
  LV_INLINE explicit operator bool() const { return bool(view_); }

  // Elements outside the span, and all of an absent operand, are `absent`.
  LV_DEVICE Fetched<T> fetch(Span span, T absent = 0) const {
    Fetched<T> out{{{absent, absent, absent, absent}}, dtype_of<T>};
    if (!view_) return out;
    if (packed_ && span.whole()) {
      const Index at = view_.ndim == 1 ? span.first : view_.offset(span.first);
      if (view_.dtype == dtype_of<T>) {
        out.bits = *quad<T>(at);
      } else if (item_size(view_.dtype) == 2) {
        const Quad<std::uint16_t> narrow = *quad<std::uint16_t>(at);
        memcpy(&out.bits, &narrow, sizeof narrow);
        out.dtype = view_.dtype;
      } else {
        const Quad<std::uint8_t> narrow = *quad<std::uint8_t>(at);
        memcpy(&out.bits, &narrow, sizeof narrow);
        out.dtype = DType::u8;
      }
    } else if (repeats_ && span.whole()) {
      const bool scalar = view_.ndim == 1 && view_.dtype == dtype_of<T>;
      const T value = scalar ? *static_cast<const T*>(view_.data) : read_any<T>(view_, span.first);
      out.bits = {{value, value, value, value}};
    } else {
      LV_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (span.has(i)) out.bits.at[i] = read_any<T>(view_, span.first + i);
      }
    }
    return out;
  }

  // To a contiguous floating-point tensor, unless it is absent.
  LV_DEVICE void store(Span span, Quad<T> values) const {
    if (!view_) return;
    if (packed_ && span.whole()) {
      if (view_.dtype == DType::bf16) return narrow<__nv_bfloat16>(span, values);
      if (view_.dtype == DType::f16) return narrow<__half>(span, values);
      *quad<T>(span.first) = values;
      return;
    }
    LV_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (span.has(i)) write(view_.data, view_.dtype, span.first + i, values.at[i]);
    }
  }

 private:
  template <class Stored>
  LV_DEVICE Quad<Stored>* quad(Index at) const {
    return reinterpret_cast<Quad<Stored>*>(static_cast<Stored*>(view_.data) + at);
  }
  template <class Stored>
  LV_DEVICE void narrow(Span span, Quad<T> v) const {
    store_quad(static_cast<Stored*>(view_.data) + span.first, v);
  }

  View view_;
  bool packed_;   // whole quads are aligned and adjacent in memory
  bool repeats_;  // whole quads hold one value
};

}  // namespace lv
