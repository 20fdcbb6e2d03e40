// Adam on a range of one tensor.
#pragma once

#include "kernels.h"
#include "math/adam.h"

namespace lv {

template <class T>
class AdamUpdate {
 public:
  AdamUpdate() = default;
  AdamUpdate(const Adam& p, std::size_t tensor)
      : first_(p.first_moments[tensor].as<T>()),
        second_(p.second_moments[tensor].as<T>()),
        rate_(T(p.schedule.as<double>()[2 * p.schedule_rows[tensor]] * p.rates[tensor])),
        correction_(T(p.schedule.as<double>()[2 * p.schedule_rows[tensor] + 1])) {}
  explicit operator bool() const { return first_ != nullptr; }

  // `parameter` and `grad` point at element `start`.
  LV_INLINE void apply(T* parameter, const T* grad, Index start, Index n) const {
    T *const first = first_ + start, *const second = second_ + start;
    const T rate = rate_, correction = correction_;
    const auto step = [&](Index i, int count) LV_LAMBDA {
      Vec<T> w = load_first(parameter + i, count);
      Vec<T> m = load_first(first + i, count), v = load_first(second + i, count);
      adam(w, load_first(grad + i, count), m, v, rate, correction);
      store_first(parameter + i, w, count);
      store_first(first + i, m, count);
      store_first(second + i, v, count);
    };
    Index i = 0;
    for (; i + kLanes<T> <= n; i += kLanes<T>) step(i, kLanes<T>);
    if (i < n) step(i, int(n - i));
  }

  LV_INLINE void prefetch(const T* parameter, Index start, Index n) const {
    for (Index i = 0; i < n + Index(64 / sizeof(T)); i += 64 / sizeof(T)) {
      __builtin_prefetch(parameter + i, 1, 3);
      __builtin_prefetch(first_ + start + i, 1, 3);
      __builtin_prefetch(second_ + start + i, 1, 3);
    }
  }

 private:
  T *first_ = nullptr, *second_ = nullptr;
  T rate_ = 0, correction_ = 0;
};

}  // namespace lv
