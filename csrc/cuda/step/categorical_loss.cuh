// The categorical likelihood as a job of a step, with a team of threads for each row and column.
#pragma once

#include "cuda/categorical_loss.cuh"
#include "cuda/step/tile.cuh"

namespace lv::step {

template <class T>
LV_DEVICE void run_categorical_loss(const CategoricalLossJob& job, const Tile& tile) {
  const int thread = thread_in(tile), lanes = 1 << job.team_bits;
  const int cells = tile.rows * tile.columns, first_of_warp = (thread & -kWarp) >> job.team_bits;
  LV_NO_UNROLL
  for (int base = 0; base + first_of_warp < cells; base += kThreads >> job.team_bits) {
    const int task = base + (thread >> job.team_bits);
    const bool live = task < cells;
    const int r = live ? task / tile.columns : 0, row = tile.first_row + r;
    const int c = tile.first_column + (live ? task - r * tile.columns : 0);
    const int first = in_global(job.first)[c];
    const auto logit = [&](int place) { return at<T>(job.output, row, place); };
    const auto score = [&](int place) { return at<T>(job.scores, 0, place); };
    const TeamColumn<T, decltype(logit), decltype(score)> column{
        first,
        live ? in_global(job.first)[c + 1] - first : 0,
        live && c < job.ordinal ? job.first_centre + c : -1,
        job.ordinal,
        thread & (lanes - 1),
        lanes,
        logit,
        score};
    const T label = at<T>(job.labels, row, 0, c);
    const bool counts = !job.mask || at<T>(job.mask, row, 0, c) != 0;
    if (job.upstream) {
      column.differentiate(label, T(job.scale) * at<T>(job.upstream, row, 0, c), counts,
                           [&](int place, T d) { at<T>(job.out, row, place) = d; });
    } else {
      const T nll = column.nll(label);
      if (live && column.lane == 0) at<T>(job.out, row, c) = counts ? nll : T(0);
    }
  }
}

}  // namespace lv::step
