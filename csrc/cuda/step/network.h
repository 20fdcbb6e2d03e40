// Lowers one call of a network, or of a group of networks on one input, to layers and gradients.
#pragma once

#include "cuda/step/parameters.h"
#include "cuda/step/tiling.h"

namespace lv::step {

// Activations and deltas have their groups side by side, each padded to a multiple of four.
class NetworkPass {
 public:
  struct Options {
    bool has_input_for_each_group = false;  // laid out as activations are
    Array kept = {};                        // which of the input's columns each group reads
    Array out = {};                         // where the result goes, laid out as activations are
    Tensor saved = {};  // where to keep what backward needs, as SavedLayers in saved.h says
  };

  // Adds the forward pass. `input` is aligned.
  NetworkPass(Graph& graph, Parameters& parameters, const Network& network, const Array& input,
              const Options& options);

  const Array& output() const { return layers_.back().output; }
  // Whether each group's layers are tiles of their own.
  bool is_split() const { return is_split_; }

  // Adds the backward pass, from the output's gradient. Each result is optional. `grad_input` may
  // have fewer columns than the input, and `scale` is a factor on the parameters' gradients alone.
  void backward(const Array& grad_output, const Array& grad_input, const Tensors& grad_weights,
                const Tensors& grad_biases, const Array& scale = {});

 private:
  struct Layer {
    Packed* weights;
    Array input, output, slopes;
  };
  // One direction of a layer, in the terms of LayerJob.
  struct Direction {
    bool forward;
    Array input, output, extra, slopes;
    Activation activation;
  };

  Engine engine(const Packed& weights, bool forward, Index rows, Index depth, Index columns) const;
  void add_layer(Packed& weights, const Direction& direction);
  void add_cublas_layer(const Packed& weights, const Direction& direction);

  Graph& graph_;
  Parameters& parameters_;
  const double leaky_slope_;
  bool is_split_;
  std::vector<Layer> layers_;
};

// The columns that hold `width` values for each group.
inline Index columns_for(Index groups, Index width) {
  return groups > 1 ? groups * padded(width) : width;
}

}  // namespace lv::step
