// Standard scores, a row at a time. Hardly any row has a value beyond its reach, so the logarithms
// are left to a second pass over the tiles that have one.
#include "math/standardize.h"

#include "cpu/cpu.h"
#include "cpu/tiles.h"

namespace lv {
namespace {

// Each feature's constants, padded to whole vectors with those of the identity.
template <class T>
struct Features {
  T *shift, *scale, *reach, *log_scale;

  explicit Features(const Standardize& p) {
    const Index width = p.shift.numel(), padded = round_up(width, kLanes<T>);
    shift = static_cast<T*>(workspace(4 * padded * sizeof(T)));
    scale = shift + padded, reach = scale + padded, log_scale = reach + padded;
    const auto fill = [&](T* to, const Tensor& from, T padding) {
      read(View(from), 0, width, to);
      std::fill(to + width, to + padded, padding);
    };
    fill(shift, p.shift, 0), fill(scale, p.scale, 1), fill(reach, p.reach, INFINITY);
    for (Index i = 0; i < padded; i += kLanes<T>) store(log_scale + i, log(load(scale + i)));
  }
};

// The `n` features of one row from `column` on. Returns their log Jacobian.
template <class T>
LV_INLINE T standardize_tile(const Features<T> f, Index column, Index n, const T* x, const T* mask,
                             T* out) {
  using V = Vec<T>;
  V sum{}, strays{};
  for (Index i = 0, c = column; i < n; i += kLanes<T>, c += kLanes<T>) {
    V score = (load(x + i) - load(f.shift + c)) / load(f.scale + c), term = load(f.log_scale + c);
    if (mask) {
      const auto kept = load(mask + i) != T(0);
      score = kept ? score : V{}, term = kept ? term : V{};
    }
    store(out + i, score);
    sum += term, strays = abs(score) > load(f.reach + c) ? splat<V>(1) : strays;
  }
  if (sum_lanes(strays) == 0) return sum_lanes(sum);
  for (Index i = 0; i < n; i += kLanes<T>) {
    const Squeezed<V> y = squeeze(load(out + i), load(f.reach + column + i));
    store(out + i, y.value);
    sum += y.tail;
  }
  return sum_lanes(sum);
}

template <class T>
void standardize(const Standardize& p, int threads) {
  const Index rows = p.x.size[0], width = p.x.size[1];
  const Features<T> features(p);
  prefer_huge_pages(p.out);
  parallel(team_size(threads, 0.2 * p.x.numel()), [&](Team team) {
    Tile<T> x{View(p.x)}, mask{View(p.mask)}, out{View(p.out)};
    const Range mine = team.share(rows);
    for (Index row = mine.begin; row < mine.end; ++row) {
      double log_jacobian = 0;
      for (Index column = 0; column < width; column += kTile) {
        const Index start = row * width + column, n = least(kTile, width - column);
        log_jacobian += standardize_tile(features, column, n, x.read(start, n),
                                         mask ? mask.read(start, n) : nullptr, out.open(start, n));
        out.flush(start, n);
      }
      p.log_jacobian.as<T>()[row] = T(log_jacobian);
    }
  });
}

}  // namespace

void launch(const Standardize& p, int threads) {
  (p.x.is_double() ? standardize<double> : standardize<float>)(p, threads);
}

}  // namespace lv
