// log(e^x + e^floor), and its derivative by x.
#pragma once

#include "math/special.h"

namespace lv {

template <class V>
struct Floored {
  V value, slope;
};

template <class V>
LV_DEVICE Floored<V> soft_floor(V x, V floor) {
  const Logistic<V> gap = logistic(x - floor);
  return {(x > floor ? x : floor) + gap.tail, gap.rising};
}

}  // namespace lv
