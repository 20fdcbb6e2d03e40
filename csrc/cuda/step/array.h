// Matrices in memory as the planner sees them, and what it can tell about two uses of them.
#pragma once

#include <algorithm>
#include <limits>
#include <tuple>

#include "cuda/step/jobs.h"
#include "footprint.h"
#include "program.h"

namespace lv::step {

// The kernels index with 32 bits.
inline int small(Index value) {
  if (value > std::numeric_limits<int>::max()) {
    throw Unsupported("a tensor of the step has more than 2^31 elements");
  }
  return int(value);
}

inline Divisor divisor_for(Index value, Index largest_dividend) {
  small(value * largest_dividend);
  return {int(value), unsigned(ceil_div(Index(1) << 31, value))};
}

inline Index padded(Index columns) { return round_up(columns, 4); }

// Strides count elements. One of 0 repeats the same row or column.
struct Array {
  char* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0, columns = 0, pitch = 0, step = 0;
  // Only maps can use an array that has any of these. MapOperand says what they mean.
  const int* column_offsets = nullptr;
  Index last_offset = 0;  // the largest of them
  const Index* row_numbers = nullptr;
  Index table_pitch = 0;

  explicit operator bool() const { return data != nullptr; }
  Index item() const { return item_size(dtype); }
  bool is_strided() const { return !column_offsets && !row_numbers && !table_pitch; }
  bool varies_by_row() const { return rows > 1 && pitch != 0; }
  bool varies_by_column() const { return columns > 1 && (step != 0 || column_offsets); }

  // Whether each row can be read four elements at a time.
  bool has_aligned_rows() const {
    return step == 1 && pitch % 4 == 0 && table_pitch % 16 == 0 &&
           reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  }

  Array column_range(Index first, Index count) const {
    Array part = *this;
    part.data += first * step * item(), part.columns = count;
    return part;
  }
  Array with_shape(Index new_rows, Index new_columns, Index new_pitch, Index new_step) const {
    Array other = *this;
    std::tie(other.rows, other.columns, other.pitch, other.step) =
        std::tie(new_rows, new_columns, new_pitch, new_step);
    return other;
  }
  // The same elements with no row or column repeated, which makes equal arrays compare equal.
  Array collapsed() const {
    const bool by_row = varies_by_row(), by_column = varies_by_column();
    return with_shape(by_row ? rows : 1, by_column ? columns : 1, by_row || row_numbers ? pitch : 0,
                      by_column ? step : 0);
  }
  Matrix matrix(Index group = 0) const {
    small((rows - 1) * pitch + columns * step);
    return {data, small(pitch), small(group)};
  }

  friend bool operator==(const Array& a, const Array& b) {
    const auto fields = [](const Array& x) {
      return std::tie(x.data, x.dtype, x.rows, x.columns, x.pitch, x.step, x.column_offsets,
                      x.row_numbers, x.table_pitch);
    };
    return fields(a) == fields(b);
  }
};

// What a job reads or writes, and which of its columns touch which bytes.
struct Access : Footprint {
  // If not 0, each `unit_columns` columns of the job touch only the next `unit` bytes of a row.
  Index unit = 0, unit_columns = 1;

  // Any element of the job may touch any of the array.
  static Access anywhere(const Array& array) {
    const Array a = array.collapsed();
    const Index last = a.column_offsets ? a.last_offset : (a.columns - 1) * a.step;
    return {{reinterpret_cast<std::uintptr_t>(a.data), a.rows, a.pitch * a.item(),
             (last + 1) * a.item()}};
  }
  static Access of(const Tensor& tensor) { return {Footprint::of(tensor)}; }
  // Each row of the job touches only its own row of the array.
  static Access rows_of(const Array& array) {
    Access access = anywhere(array);
    access.by_row = array.varies_by_row();
    return access;
  }
  // Besides, each `unit_columns` of the job's columns touch only the next `columns` of the array's.
  static Access groups_of(const Array& array, Index unit_columns, Index columns) {
    Access access = rows_of(array);
    if (array.varies_by_column() && !array.column_offsets) {
      access.unit = columns * array.step * array.item(), access.unit_columns = unit_columns;
    }
    return access;
  }
  static Access elements_of(const Array& array) { return groups_of(array, 1, 1); }
};

// Whether every byte that both touch is touched by the same column tile of both jobs.
inline bool share_columns(const Access& a, Index a_tile_columns, const Access& b,
                          Index b_tile_columns) {
  const auto tile_bytes = [](const Access& x, Index columns) {
    return columns % x.unit_columns ? 0 : columns / x.unit_columns * x.unit;
  };
  const Index pitch = std::max(a.pitch, b.pitch), bytes = tile_bytes(a, a_tile_columns);
  const bool rows_line_up = (a.pitch == b.pitch || a.rows == 1 || b.rows == 1) &&
                            (pitch == 0 || std::max(a.width, b.width) <= pitch);
  return a.start == b.start && rows_line_up && bytes && bytes == tile_bytes(b, b_tile_columns);
}

}  // namespace lv::step
