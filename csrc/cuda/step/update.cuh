// Adam on a tile of a parameter. The copies that the layers read are written with the parameter.
#pragma once

#include "cuda/step/run.cuh"
#include "math/adam.h"

namespace lv::step {

// What all elements of an update share.
template <class T>
struct Rates {
  T scale = 1;
  double step_size = 0, correction = 0;

  LV_DEVICE Rates(const UpdateJob& job, unsigned table_row) {
    if (job.scale) scale = *in_global(static_cast<const T*>(job.scale));
    if (!job.first) return;
    const double* schedule = in_global(job.schedule) + table_row * job.schedule_pitch;
    step_size = schedule[0], correction = schedule[1];
  }
};

// Updates runs of elements. Their places are in the tile's coordinates, and may be outside it.
template <class T, class Layout>
class Updater {
 public:
  static constexpr int kCount = Layout::kCount;
  using Elements = Run<T, kCount>;
  struct State {
    Elements weights, first, second;
  };

  LV_DEVICE Updater(const UpdateJob& job, const Tile& tile)
      : job_(job),
        parameter_(job.parameter),
        first_(job.first),
        second_(job.second),
        first_row_(tile.first_row),
        rows_(tile.rows),
        first_column_(tile.first_column),
        columns_(tile.columns),
        group_(tile.group),
        part_(tile.part) {}

  LV_DEVICE Elements load(const Matrix matrix, int r, int c, int offset = 0) const {
    return Layout::load(address(matrix, r, c) + offset, span(r, c));
  }

  LV_DEVICE State load(int r, int c) const {
    if (!parameter_) return {};
    return {load(parameter_, r, c), load(moments(first_), r, c), load(moments(second_), r, c)};
  }

  LV_DEVICE void update(int r, int c, State state, Elements gradient, const Rates<T>& rates) const {
    const auto store = [&](const Matrix& matrix, const Elements& values, int offset = 0) {
      Layout::store(address(matrix, r, c) + offset, span(r, c), values);
    };
    const Matrix out = job_.out, transposed = job_.transposed;
    const Elements kept = job_.kept ? load(job_.kept, r, c) : Elements::filled(1);
    unrolled<kCount>(
        [&](int i) { gradient.at[i] = kept.at[i] != 0 ? rates.scale * gradient.at[i] : T(0); });
    if (!parameter_) return store(out, gradient, part_ * job_.part_pitch);
    const T rate = T(rates.step_size * job_.rate), correction = T(rates.correction);
    unrolled<kCount>([&](int i) {
      adam(state.weights.at[i], gradient.at[i], state.first.at[i], state.second.at[i], rate,
           correction);
    });
    store(parameter_, state.weights), store(moments(first_), state.first),
        store(moments(second_), state.second);
    if (!out && !transposed) return;
    unrolled<kCount>(
        [&](int i) { state.weights.at[i] = kept.at[i] != 0 ? state.weights.at[i] : T(0); });
    if (out) store(out, state.weights);
    if (!transposed) return;
    T* const to = &at<T>(transposed, first_column_ + c, first_row_ + r, group_);
    unrolled<kCount>([&](int i) {
      if (i * Layout::kStride < span(r, c))
        to[i * Layout::kStride * transposed.pitch] = state.weights.at[i];
    });
  }

 private:
  LV_DEVICE int span(int r, int c) const { return r < rows_ ? columns_ - c : 0; }
  LV_DEVICE T* address(const Matrix& matrix, int r, int c) const {
    return &at<T>(matrix, first_row_ + r, first_column_ + c, group_);
  }
  LV_DEVICE Matrix moments(void* data) const { return {data, parameter_.pitch, parameter_.group}; }

  const UpdateJob& job_;
  const Matrix parameter_;
  void *const first_, *const second_;
  const int first_row_, rows_, first_column_, columns_, group_, part_;
};

// Updates the tile with gradient(layout, updater, r, c). A tile of several rows has at most 64
// columns.
template <class T, class Gradient>
LV_DEVICE void update_tile(const UpdateJob& job, const Tile& tile, const Rates<T>& rates,
                           Gradient gradient) {
  with_row_layout<T>(job.is_aligned, [&](auto layout) {
    using Layout = decltype(layout);
    constexpr int kDown = kThreads / kRowLanes;
    const Updater<T, Layout> updater(job, tile);
    const int rows = tile.rows, columns = tile.columns, line = threadIdx.x / kRowLanes;
    // A single row is folded, so that it has work for every thread.
    const bool folded = rows == 1;
    const int r_step = folded ? 0 : kDown, c_step = folded ? kDown * kPanel : 0;
    int r = folded ? 0 : line,
        c = (folded ? line * kPanel : 0) + threadIdx.x % kRowLanes * Layout::kLaneStride;
    auto next = updater.load(r, c);
    LV_NO_UNROLL
    for (; r < rows && c < columns; r += r_step, c += c_step) {
      const auto state = next;
      next = updater.load(r + r_step, c + c_step);
      updater.update(r, c, state, gradient(layout, updater, r, c), rates);
    }
  });
}

template <class T>
LV_DEVICE void run_update(const UpdateJob& job, const Tile& tile, unsigned table_row) {
  update_tile<T>(job, tile, {job, table_row}, [&](auto, const auto& updater, int r, int c) {
    Run<T, 4> sums = {};
    LV_UNROLL_BY(4)
    for (int part = 0; part < job.parts; ++part)
      sums += updater.load(job.given, r, c, part * job.part_pitch);
    return sums;
  });
}

}  // namespace lv::step
