// Per class of each attribute: the sum of mu's guided coordinates, and the number of rows.
#include "cpu/cpu.h"
#include "cpu/panel.h"
#include "math/labels.h"

namespace lv {

void launch(const ClassSums& p, int) {
  using V = Vec<double>;
  const Index classes = p.sums.size[1], guided = p.sums.size[2], attributes = p.counts.size();
  double* const out = p.out.as<double>();
  read(View(p.sums), 0, p.sums.numel(), out);
  for (Index i = 0; i < p.sums.numel(); ++i) out[i] *= p.decay;

  const Rows<double> mu(View(p.mu), p.mu.size[1]), y(View(p.y), attributes);
  auto* const values = static_cast<double*>(workspace(8 * (guided + attributes) * kBlock));
  double* const labels = values + guided * kBlock;
  for (Index first = 0; first < p.mu.size[0]; first += kBlock) {
    const Range rows{first, least(p.mu.size[0], first + kBlock)};
    mu.read(rows, {0, guided}, values);
    y.read(rows, {0, attributes}, labels);
    for (Index t = 0, g = 0; t < attributes; ++t) {
      double* index = labels + t * kBlock;
      for (Index r = 0; r < rows.size(); r += kLanes<double>) {
        const V own = class_of(load(index + r), int(p.counts[t]));
        store(index + r,
              lane_numbers<double>() < double(rows.size() - r) ? own : splat<V>(kMissing));
      }
      for (const Index end = g + p.counts[t] - 1; g < end; ++g) {
        for (Index k = 0; k < p.counts[t]; ++k) {
          V sum{}, count{};
          for (Index r = 0; r < rows.size(); r += kLanes<double>) {
            const V x = load(values + g * kBlock + r);
            const auto counted =
                load(index + r) + (x - x) == double(k);  // false unless x is finite
            sum += counted ? x : V{};
            count += counted ? splat<V>(1) : V{};
          }
          out[k * guided + g] += sum_lanes(sum);
          out[(classes + k) * guided + g] += sum_lanes(count);
        }
      }
    }
  }
}

}  // namespace lv
