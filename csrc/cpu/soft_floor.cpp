// It is meant for a vector of parameters, so one thread does it.
#include "math/soft_floor.h"

#include "cpu/cpu.h"
#include "cpu/tiles.h"

namespace lv {
namespace {

template <class T>
void run(const SoftFloor& p) {
  Tile<T> x{View(p.x)}, floor{View(p.floor)}, grad_out{View(p.grad_out)}, out{View(p.out)};
  for_tiles(Team{}, p.x.numel(), [&](Index start, Index n) {
    const T *values = x.read(start, n), *floors = floor.read(start, n);
    const T* upstream = grad_out.read(start, n);
    T* to = out.open(start, n);
    for (Index i = 0; i < n; i += kLanes<T>) {
      const Floored<Vec<T>> y = soft_floor(load(values + i), load(floors + i));
      store(to + i, grad_out ? load(upstream + i) * y.slope : y.value);
    }
    out.flush(start, n);
  });
}

}  // namespace

void launch(const SoftFloor& p, int) { (p.x.is_double() ? run<double> : run<float>)(p); }

}  // namespace lv
