// Finds the number of threads on which a repeated step is fastest.
//
// No estimate can know it: a cache line takes 40 ns or 220 between two cores of one processor, and
// other programs may hold some of them. No result depends on it, so it is measured. Now and then a
// few steps try half or twice as many, rarely enough that lost trials cost a hundredth of the time.
#pragma once

#include <algorithm>

namespace lv {

class ThreadTuner {
 public:
  // For the next step.
  int threads(int limit) {
    if (limit != limit_) *this = ThreadTuner(), limit_ = limit;
    return limit >> (halvings_ + (trying_ ? direction_ : 0));
  }

  // What that step took.
  void record(double seconds) {
    if (limit_ == 1) return;
    ++steps_, spent_ += seconds;
    if (!trying_) {
      if (steps_ < period_) return;
      if (halvings_ + direction_ < 0 || limit_ >> (halvings_ + direction_) == 0) direction_ *= -1;
      usual_ = spent_ / steps_;
      return begin(true);
    }
    if (steps_ <= kWarmUp) return void(warming_ = spent_);
    const double mean = (spent_ - warming_) / (steps_ - kWarmUp);
    if (steps_ < kTrial && mean < 1.25 * usual_) return;
    if (mean < 0.97 * usual_) {
      halvings_ += direction_, period_ = kLeastPeriod;
    } else {
      direction_ *= -1, period_ = std::max(kLeastPeriod, 100 * (spent_ / usual_ - steps_));
    }
    begin(false);
  }

 private:
  static constexpr double kWarmUp = 2, kTrial = 10, kLeastPeriod = 32;  // steps

  void begin(bool trial) { trying_ = trial, steps_ = spent_ = 0; }

  int limit_ = 0, halvings_ = 0, direction_ = 1;
  bool trying_ = false;
  double steps_ = 0, period_ = kLeastPeriod;
  double spent_ = 0, warming_ = 0, usual_ = 0;  // seconds
};

}  // namespace lv
