// The Guided VAE's preparation of z for its guidance. A batch of z is small, so one thread does it.
#include <cmath>

#include "cpu/cpu.h"
#include "cpu/primitives.h"
#include "cpu/tiles.h"

namespace lv {
namespace {

template <class V>
LV_INLINE V clamp(V x, Scalar<V> reach) {
  return x < -reach ? splat<V>(-reach) : x > reach ? splat<V>(reach) : x;
}

template <class T>
void confine(const ConfineForward& p, Index batch) {
  const RowSums<T> penalty(p.penalty, p.z.numel(), 1.0 / batch);
  Tile<T> z{View(p.z)}, near{View(p.near)};
  penalty.accumulate(Team{}, [&](Index start, Index n, T* squares) {
    const T* from = z.read(start, n);
    T* to = near.open(start, n);
    for (Index i = 0; i < n; i += kLanes<T>) {
      const Vec<T> x = load(from + i), kept = clamp(x, T(p.reach));
      store(to + i, kept), store(squares + i, (x - kept) * (x - kept));
    }
    near.flush(start, n);
  });
  penalty.finish();
}

template <class T>
void emphasize(const ConfineForward& p) {
  const RowSums<T> curvature(p.weight, p.logvar.numel(), 1);
  Tile<T> logvar{View(p.logvar)};
  curvature.accumulate(Team{}, [&](Index start, Index n, T* terms) {
    const T* from = logvar.read(start, n);
    for (Index i = 0; i < n; i += kLanes<T>) {
      const Vec<T> x = load(from + i);
      store(terms + i, exp(x < T(kLeastLogvar) ? splat<Vec<T>>(-kLeastLogvar) : -x) - T(1));
    }
  });
  curvature.finish();
  T beta = 1;
  if (p.beta) read(View(p.beta), 0, 1, &beta);
  T* const weight = p.weight.as<T>();
  for (Index row = 0; row < p.z.size[0]; ++row) {
    const T square = weight[row] * beta * T(p.sharpness);
    weight[row] = std::sqrt(std::clamp(square, T(1), T(p.most * p.most)));
  }
}

template <class T>
void backward(const ConfineBackward& p, Index batch) {
  Tile<T> z{View(p.z)}, grad_near{View(p.grad_near)}, grad_z{View(p.grad_z)};
  T pull = 0;
  if (p.grad_penalty) read(View(p.grad_penalty), 0, 1, &pull);
  pull *= T(2.0 / batch);
  for_tiles(Team{}, p.z.numel(), [&](Index start, Index n) {
    const T *from = z.read(start, n), *upstream = grad_near.read(start, n);
    T* to = grad_z.open(start, n);
    for (Index i = 0; i < n; i += kLanes<T>) {
      const Vec<T> x = load(from + i), kept = clamp(x, T(p.reach));
      store(to + i, kept == x ? load(upstream + i) : pull * (x - kept));
    }
    grad_z.flush(start, n);
  });
}

}  // namespace

void launch(const ConfineForward& p, const Slice& slice) {
  (p.z.is_double() ? confine<double> : confine<float>)(p, slice.batch);
  (p.z.is_double() ? emphasize<double> : emphasize<float>)(p);
}

void launch(const ConfineBackward& p, const Slice& slice) {
  (p.z.is_double() ? backward<double> : backward<float>)(p, slice.batch);
}

void launch(const ConfineForward& p, int) { launch(p, Slice{0, p.z.size[0]}); }
void launch(const ConfineBackward& p, int) { launch(p, Slice{0, p.z.size[0]}); }

}  // namespace lv
