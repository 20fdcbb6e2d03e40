// The memory that a job touches. From it, both back ends find which jobs of a step must wait for
// which, and which can be run row by row.
#pragma once

#include <algorithm>

#include "tensor.h"

namespace lv {

// `width` bytes in each of `rows` rows, which start `pitch` bytes apart.
struct Footprint {
  std::uintptr_t start;
  Index rows, pitch, width;
  // Whether row r of the job touches only row r of these.
  bool by_row = false;

  std::uintptr_t end() const { return start + (rows - 1) * pitch + width; }

  // Any row of the job may touch any of the tensor.
  static Footprint of(const Tensor& tensor) {
    return {reinterpret_cast<std::uintptr_t>(tensor.data), 1, 0, extent(tensor, 0)};
  }
  // Each row of the job touches only its own row of the tensor.
  static Footprint by_rows_of(const Tensor& tensor) {
    const Index pitch = tensor.stride[0] * item_size(tensor.dtype);
    return {of(tensor).start, tensor.size[0], pitch, extent(tensor, 1), pitch != 0};
  }

 private:
  // The bytes that the axes from `first_axis` on reach over.
  static Index extent(const Tensor& tensor, int first_axis) {
    Index last = 0;
    for (int d = first_axis; d < tensor.ndim; ++d) last += (tensor.size[d] - 1) * tensor.stride[d];
    return (last + 1) * item_size(tensor.dtype);
  }
};

inline bool overlap(const Footprint& a, const Footprint& b) {
  if (a.end() <= b.start || b.end() <= a.start) return false;
  if (a.pitch != b.pitch || a.pitch == 0) return true;
  // They may still be different columns of one matrix.
  const Index shift = (Index(b.start - a.start) % a.pitch + a.pitch) % a.pitch;
  return shift < a.width || shift + b.width > a.pitch;
}

// Whether every byte that both touch is touched by the same row of both jobs.
inline bool share_rows(const Footprint& a, const Footprint& b) {
  const auto both = std::max(a.start + a.width, b.start + b.width) - std::min(a.start, b.start);
  return a.by_row && b.by_row && a.pitch == b.pitch && Index(both) <= a.pitch;
}

}  // namespace lv
