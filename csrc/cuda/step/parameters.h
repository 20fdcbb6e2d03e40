// The parameters of a step: the copies of them that layers read, their gradients, and Adam.
#pragma once

#include <deque>
#include <optional>

#include "cuda/step/graph.h"

namespace lv::step {

// A layer's weights [groups][outputs][inputs], or its biases, which have one "output" and an input
// for each unit. Products read copies in which each group's sizes are padded to multiples of four.
struct Packed {
  enum class Kind {
    biases,        // `padded` is [1][groups * inputs]
    shared_input,  // `padded` is [groups * outputs][inputs], and `transposed` is its transpose
    own_inputs,    // `padded` is the same, and `transposed` is [groups * inputs][outputs]
  };

  Tensor source;  // with three axes
  Kind kind;
  Array kept;  // optional, as in UpdateJob
  // Whether the copies are made before a run and then kept current by Adam, or in each step.
  bool persistent;
  Array padded = {}, transposed = {};

  Index groups() const { return source.size[0]; }
  Index outputs() const { return source.size[1]; }
  Index inputs() const { return source.size[2]; }
};

// Weights or biases as [groups][outputs][inputs]. `is_bias` says that there is no axis of outputs.
Tensor with_three_axes(const Tensor& tensor, bool is_bias);

// gradient[g] = scale * deltas[g]^T @ inputs[g], where each matrix has its groups side by side.
struct Gradient {
  Array deltas, inputs;
  Index deltas_group, inputs_group;
  Array scale, kept;  // optional
  Tensor out;         // with three axes
};

class Parameters {
 public:
  explicit Parameters(Graph& graph) : graph_(graph) {}

  Packed& pack(const Tensor& source, Packed::Kind kind, const Array& kept = {});
  // The copy is made at `place`, if that is given.
  const Array& transposed(Packed& packed, char* place = nullptr);
  void add_gradient(const Gradient& gradient);
  // The same with deltas of 1, which sums the inputs over their rows.
  void add_column_sums(const Array& inputs, Index inputs_group, const Array& scale,
                       const Tensor& out);
  // Comes last. It also fills the preamble.
  void add_updates(const Adam& adam);

 private:
  // Removes and returns the node that computes the gradient, if nothing but Adam needs it in
  // memory.
  std::optional<Node> take_gradient(const Tensor& gradient);
  bool is_persistent(const Tensor& source) const;

  Graph& graph_;
  std::deque<Packed> packed_;
  Array ones_;
};

}  // namespace lv::step
