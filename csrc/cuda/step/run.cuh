// The ways in which a Run, the few elements of a row that one thread takes, can lie in memory.
#pragma once

#include "cuda/step/tile.cuh"

namespace lv::step {

// In each layout, `span` is the number of columns from the run's first to the end of the row. It
// may be zero or less, and elements past it are neither read nor written.

// The elements are kApart apart, and are read and written one by one.
template <class T, int kElements, int kApart>
struct Scattered {
  static constexpr int kCount = kElements, kStride = kApart,
                       kLaneStride = kApart > 1 ? 1 : kElements;
  using Elements = Run<T, kCount>;

  static LV_DEVICE Elements load(const T* from, int span, T absent = 0) {
    Elements run;
    unrolled<kCount>([&](int i) { run.at[i] = i * kStride < span ? from[i * kStride] : absent; });
    return run;
  }
  static LV_DEVICE void store(T* to, int span, const Elements& run) {
    unrolled<kCount>([&](int i) {
      if (i * kStride < span) to[i * kStride] = run.at[i];
    });
  }
};

// Four adjacent elements in one piece, for matrices whose rows are whole aligned quads.
template <class T>
struct Whole {
  static constexpr int kCount = 4, kStride = 1, kLaneStride = 4;
  using Elements = Run<T, kCount>;

  static LV_DEVICE Elements load(const T* from, int span, T absent = 0) {
    Elements run = Elements::filled(absent);
    if (span > 0) run = *reinterpret_cast<const Elements*>(from);
    return run;
  }
  static LV_DEVICE void store(T* to, int span, const Elements& run) {
    if (span > 0) *reinterpret_cast<Elements*>(to) = run;
  }
};

template <class T>
using Pair = Scattered<T, 2, 1>;

// So many adjacent threads take a row of 64 columns. Calls body with their layout.
constexpr int kRowLanes = kPanel / 4;
template <class T, class Body>
LV_DEVICE void with_row_layout(bool is_aligned, Body body) {
  is_aligned ? body(Whole<T>{}) : body(Scattered<T, 4, kRowLanes>{});
}

}  // namespace lv::step
