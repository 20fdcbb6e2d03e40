// The frame of the elementwise kernels. They work on tiles small enough for the L1 cache: a dense
// operand is used in place, and any other dtype or layout passes through a buffer. So each formula
// is compiled for float and double alone, and no input is ever copied whole.
#pragma once

#include <sys/mman.h>

#include <algorithm>

#include "cpu/convert.h"
#include "cpu/simd.h"
#include "cpu/team.h"

namespace lv {

constexpr Index kTile = 1024;

// A tile is always usable up to the next whole vector.
template <class T>
class Tile {
 public:
  explicit Tile(const View& view)
      : view_(view), dense_(view && view.dtype == dtype_of<T> && view.stride[0] == 1) {}
  explicit operator bool() const { return bool(view_); }

  // An absent operand reads as `absent`.
  T* read(Index start, Index n, T absent = 0) {
    if (T* direct = in_place(start, n)) return direct;
    const Index padded = round_up(n, kLanes<T>);
    if (padded <= constant_) return buffer_;
    if (!view_ || view_.constant()) {
      if (view_) lv::read(view_, 0, 1, &absent);
      std::fill_n(buffer_, constant_ = padded, absent);
    } else {
      store(buffer_ + padded - kLanes<T>, Vec<T>{});
      lv::read(view_, start, n, buffer_);
    }
    return buffer_;
  }

  // Where to put results; `flush` then completes the write. An absent output discards them.
  T* open(Index start, Index n) {
    T* direct = in_place(start, n);
    return direct ? direct : buffer_;
  }
  void flush(Index start, Index n) {
    if (view_ && !in_place(start, n)) write(view_, start, n, buffer_);
  }

 private:
  T* in_place(Index start, Index n) const {
    if (!dense_ || n % kLanes<T> != 0) return nullptr;
    const bool unbroken =
        view_.ndim == 1 || (n <= view_.size[0] && start % view_.size[0] + n <= view_.size[0]);
    return unbroken ? static_cast<T*>(view_.data) + view_.offset(start) : nullptr;
  }

  const View view_;
  const bool dense_;
  Index constant_ = 0;  // how much of the buffer holds a constant operand
  alignas(64) T buffer_[kTile];
};

// Calls body(start, n) on this thread's share of the tiles of [0, total).
template <class Body>
LV_INLINE void for_tiles(Team team, Index total, Body body) {
  const Range mine = team.share(total, kTile);
  for (Index start = mine.begin; start < mine.end; start += kTile) {
    body(start, least(kTile, mine.end - start));
  }
}

// First touches of a large fresh tensor cost more than the kernel, unless its pages are huge.
inline void prefer_huge_pages([[maybe_unused]] const Tensor& out) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHuge = 2 << 20;
  const std::uintptr_t bytes = out.numel() * item_size(out.dtype);
  if (bytes < 2 * kHuge) return;
  const auto begin = reinterpret_cast<std::uintptr_t>(out.data);
  const std::uintptr_t aligned = (begin + kHuge - 1) & -kHuge;
  madvise(reinterpret_cast<void*>(aligned), (begin + bytes - aligned) & -kHuge, MADV_HUGEPAGE);
#endif
}

// Sums `total` values into the elements of `out`, an equal range for each. Tiles and the order
// of additions depend on the shape alone, never on the number of threads.
template <class T>
class RowSums {
 public:
  RowSums(const Tensor& out, Index total, double scale)
      : out_(out.as<T>()),
        rows_(out.numel()),
        width_(rows_ ? total / rows_ : 0),
        segments_(ceil_div(width_, kTile)),
        scale_(scale),
        partials_(segments_ > 1 ? static_cast<T*>(workspace(rows_ * segments_ * sizeof(T)))
                                : nullptr) {
    prefer_huge_pages(out);
  }

  // compute(start, n, values) fills in this thread's share of the values.
  template <class Compute>
  LV_INLINE void accumulate(Team team, Compute compute) const {
    if (width_ == 0) return;
    alignas(64) T values[kTile];
    const Index rows_per_tile = std::max<Index>(kTile / width_, 1);
    const Range mine = team.share(partials_ ? rows_ * segments_ : ceil_div(rows_, rows_per_tile));
    for (Index tile = mine.begin; tile < mine.end; ++tile) {
      const Index row = partials_ ? tile / segments_ : tile * rows_per_tile;
      const Index rows = least(rows_per_tile, rows_ - row);
      const Index skip = partials_ ? (tile - row * segments_) * kTile : 0;
      const Index n = least(kTile, rows * width_ - skip);
      compute(row * width_ + skip, n, values);
      if (partials_) {
        partials_[tile] = sum_of(values, n);
      } else if (width_ == 1) {
        for (Index r = 0; r < rows; ++r) out_[row + r] = values[r] * T(scale_);
      } else {
        for (Index r = 0; r < rows; ++r) {
          out_[row + r] = T(sum_of(values + r * width_, width_) * scale_);
        }
      }
    }
  }

  // After every thread has accumulated.
  void finish() const {
    if (segments_ == 1) return;
    for (Index row = 0; row < rows_; ++row) {
      double sum = 0;
      for (Index segment = 0; segment < segments_; ++segment)
        sum += partials_[row * segments_ + segment];
      out_[row] = T(sum * scale_);
    }
  }

 private:
  T* const out_;
  const Index rows_, width_, segments_;
  const double scale_;
  T* const partials_;
};

}  // namespace lv
