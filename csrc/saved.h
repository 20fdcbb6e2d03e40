// How many elements each forward kernel leaves in `saved` for its backward kernel.
//
// `Size` is Index, or for Python a size that may be symbolic (bindings/saved.h).
#pragma once

#include <utility>

#include "kernels.h"

namespace lv {

// The rows of a batch that the CPU's MLP engine takes at a time. It saves whole blocks.
constexpr Index kBlock = 64;

// How many arrays of its output's size a layer saves. A linear last layer needs none.
inline Index saved_arrays(const std::vector<Activation>& activations, std::size_t layer) {
  if (layer + 1 == activations.size() && activations[layer] == Activation::identity) return 0;
  return saves_derivative(activations[layer]) ? 2 : 1;
}

// For MlpForward on the CPU. `widths` has each layer's number of outputs. If the second arrays are
// larger than a cache, there is no room for them: each layer then keeps only its activation's
// input, from which backward computes both.
template <class Size>
Size mlp_saved(Size rows, Size groups, const std::vector<Size>& widths,
               const std::vector<Activation>& activations) {
  Size first = 0, second = 0;
  for (std::size_t l = 0; l < activations.size(); ++l) {
    first = first + widths.at(l) * Index(saved_arrays(activations, l) > 0);
    second = second + widths.at(l) * Index(saved_arrays(activations, l) > 1);
  }
  const Size lines = ceil_div(rows, kBlock) * kBlock * groups;
  return lines * first + least(lines * second, Size(1 << 19));
}

// For MlpForward on a GPU: where each layer has its arrays, each group of which is padded to a
// multiple of four columns. `widths` starts with the input's.
template <class Size>
struct SavedLayers {
  struct Offsets {
    Size transposed;  // a copy of the weights
    Size output;      // but for the last layer
    Size slopes;      // if there is an activation
  };
  std::vector<Offsets> layers;
  Size end = 0;

  SavedLayers(Size rows, Size groups, const std::vector<Size>& widths,
              const std::vector<Activation>& activations) {
    const auto take = [&](Size size) { return std::exchange(end, end + size); };
    for (std::size_t l = 0; l < activations.size(); ++l) {
      const Size columns = ceil_div(widths.at(l + 1), 4) * 4 * groups;
      layers.push_back({take(ceil_div(widths[l], 4) * 4 * columns),
                        take(l + 1 < activations.size() ? rows * columns : Size(0)),
                        take(activations[l] != Activation::identity ? rows * columns : Size(0))});
    }
  }
};

// For ReparameterizeKlForward, from z's number of elements. Beyond what a cache holds, making the
// noise again is cheaper than keeping it.
template <class Size>
Size reparameterize_kl_saved(Size z) {
  return least(z, Size(1 << 20));
}

// For GuidanceLossForward, from the numbers of elements of z and of each parameter: z has a
// gradient from each of the two losses, and a parameter from one. GuidanceLayout has their places.
template <class Size>
Size guidance_loss_saved(Size z, const std::vector<Size>& parameters) {
  Size total = z * 2;
  for (const Size& parameter : parameters) total = total + parameter;
  return total;
}

}  // namespace lv
