// Turns a recorded step's kernels, or a single call's, into nodes. In a step, a backward kernel
// finds what its forward kernel left by the address of a tensor that both are given.
#pragma once

#include <map>

#include "cuda/step/network.h"

namespace lv::step {

class Lowering {
 public:
  explicit Lowering(Graph& graph) : graph_(graph), parameters_(graph) {}

  void lower_step(const Step& step);
  void lower_call(const Kernel& kernel);

 private:
  struct GuidancePass {
    NetworkPass adversary;
    Array d_guesses, d_z, d_slope, d_bias;
  };

  // lower_elementwise.cpp
  void lower(const Gather&);
  void lower(const Pointwise&);
  void lower(const Sum&);
  void lower(const ReparameterizeKlForward&);
  void lower(const ReparameterizeKlBackward&);
  void lower(const ReconstructionLossForward&);
  void lower(const ReconstructionLossBackward&);
  // lower_categorical_loss.cpp
  void lower(const CategoricalLossForward&);
  void lower(const CategoricalLossBackward&);
  // lower_guidance.cpp
  void lower(const GuidanceLossForward&);
  void lower(const GuidanceLossBackward&);
  void lower(const ClassSums&);
  void add_gradients(GuidancePass& pass, const Array& d_inhibition, const Tensors& grads,
                     const Array& excited_scale, const Array& inhibited_scale);
  // lower_models.cpp
  void lower(const Standardize&);
  void lower(const SoftFloor&);
  void lower(const ConfineForward&);
  void lower(const ConfineBackward&);
  // lower_mlp.cpp
  void lower(const MlpForward&);
  void lower(const MlpBackward&);
  NetworkPass& add_forward_pass(const MlpInput& in, const Array& out, const Tensor& saved);
  // lowering.cpp
  void lower(const WarpForward&);
  void lower(const WarpBackward&);
  void lower(const Adam& adam) { parameters_.add_updates(adam); }
  void lower(const Shuffle&) { throw Unsupported("the step shuffles"); }

  template <class Key, class Found>
  static Found& forward_pass(std::map<Key, Found>& passes, const Key& key) {
    const auto found = passes.find(key);
    if (found == passes.end())
      throw Unsupported("a backward kernel has no forward kernel in the step");
    return found->second;
  }

  Graph& graph_;
  Parameters parameters_;
  std::map<std::vector<void*>, NetworkPass> networks_;  // by all their inputs
  std::map<std::vector<void*>, Array> noise_;  // sigma * eps, by mu, logvar and the noise's source
  std::map<void*, GuidancePass> guidance_;     // by `saved`
};

}  // namespace lv::step
