// A network within the phases of a step (phases.h).
#pragma once

#include <memory>

#include "cpu/team.h"
#include "kernels.h"

namespace lv {

// Threads take whole multiples of this many rows, which fill a vector and a cache line.
constexpr Index kRowUnit = 16;

// The rows that a thread gives to a call lie within one block, and start on a unit.
class PhasedNetwork {
 public:
  virtual ~PhasedNetwork() = default;

  // Takes the backward kernel, if it is this network's and can run on rows. `update` is optional,
  // and as for launch(MlpBackward, Adam).
  virtual bool take_backward(const Kernel& kernel, const Adam* update) = 0;
  // An estimate of one thread's time for a step.
  virtual double nanoseconds() const = 0;

  virtual void begin_step() = 0;
  virtual void forward(Range rows) = 0;
  virtual void backward(Range rows) = 0;
  virtual void sum_gradients(Team team) = 0;
  // What is left of each kernel once the gradients have been summed.
  virtual void finish_forward() {}
  virtual void finish_backward(int /*threads*/) {}
};

// Null if the kernel cannot run on rows.
std::unique_ptr<PhasedNetwork> phased_network(const MlpForward&);
std::unique_ptr<PhasedNetwork> phased_network(const GuidanceLossForward&);

}  // namespace lv
