// A team of adjacent threads of one warp on one row's column, for the categorical kernels and the
// step's job alike.
#pragma once

#include "cuda/block.h"
#include "math/categorical_loss.h"

namespace lv {

// The `Column` of math/categorical_loss.h. Every thread of a warp must go through the same
// shuffles, so a column that is not ordinal has NaN scores, and a team with no work has no classes.
// `Read` gives an element of the output's row, and `ReadScore` one of the scores.
template <class T, class Read, class ReadScore>
struct TeamColumn {
  int first, count;
  int parabola, ordinal;  // the centre's place or -1, and the distance to the log precision
  int lane, lanes;
  Read read;
  ReadScore read_score;

  template <class Body>
  LV_DEVICE void for_classes(int begin, int end, Body body) const {
    LV_UNROLL_BY(2)
    for (int k = begin + lane; k < end; k += lanes) body(k, T(k));
  }
  LV_DEVICE T logit(int k) const { return read(first + k); }
  LV_DEVICE T score(int k) const { return parabola < 0 ? T(NAN) : read_score(first + k); }
  LV_DEVICE T centre() const { return parabola < 0 ? T(0) : read(parabola); }
  LV_DEVICE T log_precision() const { return parabola < 0 ? T(0) : read(parabola + ordinal); }
  LV_DEVICE void keep(int, T) const {}
  template <class Compute>
  LV_DEVICE T kept(int, Compute compute) const {
    return compute();
  }
  LV_DEVICE T largest(T x) const {
    return combined(x, [](T a, T b) { return a > b ? a : b; });
  }
  LV_DEVICE T sum(T x) const {
    return combined(x, [](T a, T b) { return a + b; });
  }

  LV_DEVICE T nll(T label) const { return Categorical<T, true, TeamColumn>(*this, label).nll(); }

  // Calls write(place, derivative) for the column's places in the row, with zero unless it
  // `counts`.
  template <class Write>
  LV_DEVICE void differentiate(T label, T weight, bool counts, Write write) const {
    const auto d =
        Categorical<T, true, TeamColumn>(*this, label).differentiate(weight, [&](int k, T x) {
          write(first + k, counts ? x : 0);
        });
    if (lane > 0 || parabola < 0) return;
    write(parabola, counts ? d.centre : 0), write(parabola + ordinal, counts ? d.log_precision : 0);
  }

 private:
  template <class Combine>
  LV_DEVICE T combined(T x, Combine combine) const {
    LV_NO_UNROLL
    for (int step = 1; step < lanes; step *= 2) {
      x = combine(x, __shfl_xor_sync(0xFFFFFFFFu, x, step));
    }
    return x;
  }
};

}  // namespace lv
