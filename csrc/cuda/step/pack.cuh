// Copies a layer's weights or biases into the padded forms that products read.
#pragma once

#include "cuda/step/tile.cuh"

namespace lv::step {

// A thread takes four rows of one column, which is a quad of the transposed copy.
template <class T>
LV_DEVICE void run_pack(const PackJob& job, const Tile& tile) {
  const int thread = thread_in(tile), r = thread >> job.column_bits << 2,
            c = thread & ((1 << job.column_bits) - 1);
  if (r >= tile.rows || c >= tile.columns) return;
  const int row = tile.first_row + r, column = tile.first_column + c, group = tile.group;
  const bool is_kept = column < job.columns && (!job.kept || at<T>(job.kept, group, column) != 0);
  const int live = is_kept ? job.rows - row : 0;
  const Index first = group * job.group_stride + row * job.row_stride + column * job.column_stride;
  const Quad<T> values = with_stored_type(job.dtype, [&](auto stored) {
    const auto* const from = in_global(static_cast<const decltype(stored)*>(job.source)) + first;
    Quad<T> loaded;
    unrolled<4>(
        [&](int i) { loaded.at[i] = i < live ? widen<T>(from[i * job.row_stride]) : T(0); });
    return loaded;
  });
  unrolled<4>([&](int i) {
    if (job.padded && r + i < tile.rows) at<T>(job.padded, row + i, column, group) = values.at[i];
  });
  if (job.transposed)
    reinterpret_cast<Quad<T>&>(at<T>(job.transposed, column, row, group)) = values;
}

}  // namespace lv::step
