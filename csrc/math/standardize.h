// A standard score whose far tails grow only logarithmically:
//   score = (x - shift) / scale,   near = clamp(score, -reach, reach)
//   value = near + sign(score) * tail,   tail = log(1 + |score - near|)
// Then log(dx / d value) = log(scale) + tail.
#pragma once

#include "primitives.h"

namespace lv {

template <class V>
struct Squeezed {
  V value, tail;
};

template <class V>
LV_DEVICE Squeezed<V> squeeze(V score, V reach) {
  using T = Scalar<V>;
  constexpr T kFarthest = T(1e37);  // a score may have overflowed
  V far = abs(score) - reach;
  far = far > kFarthest ? splat<V>(kFarthest) : far;
  const V tail = log(T(1) + (far > T(0) ? far : V{})), size = reach + tail;
  return {far > T(0) ? (score < T(0) ? -size : size) : score, tail};
}

}  // namespace lv
