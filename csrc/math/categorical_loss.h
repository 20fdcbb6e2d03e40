// The categorical likelihood of one column: log(sum over k of exp(logit k)) - logit[label].
// The logit of an ordinal column's class also gets -precision * (score - centre)^2 / 2, where
// 1 / precision = exp(-log_precision) + 0.001. Without that bound, one stray row could overflow.
//
// A back end supplies the column's memory and threads as a `Column`, with these members:
//   for_classes(begin, end, body)  calls body(k, k as V) for this thread's classes in that range
//   count                          the number of classes
//   logit(k), score(k)             the inputs; a class whose score is NaN has no parabola
//   centre(), log_precision()
//   keep(k, x), kept(k, compute)   one value for each class, stored or else computed again
//   largest(x), sum(x)             over the threads that share the column
#pragma once

#include "primitives.h"

namespace lv {

template <class V, bool kOrdinal, class Column>
class Categorical {
  using T = Scalar<V>;
  // Long sums are taken in segments, so that their rounding error stays that of a short one.
  static constexpr int kSegment = 128;
  static constexpr T kLeastVariance = 1e-3;

 public:
  LV_DEVICE Categorical(const Column& column, V label) : column_(column), label_(label) {
    if constexpr (kOrdinal)
      centre_ = column.centre(),
      precision_ = T(1) / (exp(-column.log_precision()) + kLeastVariance);
    V top = splat<V>(-T(INFINITY)), chosen{}, hits{}, total{};
    column.for_classes(0, column.count, [&](int k, V place) {
      const V x = logit(k);
      if constexpr (kOrdinal) column.keep(k, x);
      top = x > top ? x : top;
      chosen = label == place ? x : chosen;
      hits = label == place ? splat<V>(1) : hits;
    });
    top_ = column.largest(top), chosen_ = column.sum(chosen);
    for (int begin = 0; begin < column.count; begin += kSegment) {
      V subtotal{};
      column.for_classes(begin, least(begin + kSegment, column.count), [&](int k, V) {
        const V odds = odds_of(column.kept(k, [&] { return logit(k); }));
        column.keep(k, odds), subtotal += odds;
      });
      total += subtotal;
    }
    // A label that is no class makes everything NaN.
    total = column.sum(total);
    total_ = column.sum(hits) == T(0) ? splat<V>(T(NAN)) : total;
  }

  LV_DEVICE V nll() const { return top_ - chosen_ + log(total_); }

  struct ParabolaGradient {
    V centre, log_precision;
  };

  // Hands weight * d nll / d logit k to store(k, derivative), and returns the parabola's.
  template <class Store>
  LV_DEVICE ParabolaGradient differentiate(V weight, Store store) const {
    const V factor = weight / total_;
    V first{}, second{};
    column_.for_classes(0, column_.count, [&](int k, V place) {
      const V odds = column_.kept(k, [&] { return odds_of(logit(k)); });
      const V d = factor * (label_ == place ? odds - total_ : odds);
      store(k, d);
      if constexpr (kOrdinal) first += d * gap(k), second += d * gap(k) * gap(k);
    });
    if constexpr (kOrdinal) first = column_.sum(first), second = column_.sum(second);
    return {precision_ * first,
            T(-0.5) * precision_ * (T(1) - kLeastVariance * precision_) * second};
  }

 private:
  // Relative to the likeliest class. Odds far below any rounding error become zero, because the
  // denormal gradients that they lead to slow down the products of some processors.
  LV_DEVICE V odds_of(V logit) const {
    const V x = logit - top_, lowest = splat<V>(sizeof(T) == 4 ? -50 : -500);
    const V odds = exp_unchecked(lowest > x ? lowest : x);
    return lowest > x ? V{} : odds;
  }
  LV_DEVICE V gap(int k) const {
    const T score = column_.score(k);
    return score == score ? score - centre_ : V{};
  }
  LV_DEVICE V logit(int k) const {
    if constexpr (kOrdinal) return column_.logit(k) + T(-0.5) * precision_ * gap(k) * gap(k);
    return column_.logit(k);
  }

  const Column& column_;
  const V label_;
  V centre_{}, precision_{}, top_, chosen_, total_;
};

}  // namespace lv
