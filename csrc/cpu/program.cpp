// A step on the CPU: its kernels in phases, with Adam folded into the networks' backward passes.
#include "program.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>

#include "cpu/cpu.h"
#include "cpu/phases.h"
#include "cpu/thread_tuner.h"

namespace lv {
namespace {

// Moves the update of one parameter from `from` to the end of `to`.
void move_update(Adam& from, std::size_t i, Adam& to) {
  const auto move = [i](auto& source, auto& target) {
    target.push_back(source[i]);
    source.erase(source.begin() + i);
  };
  move(from.parameters, to.parameters), move(from.grads, to.grads), move(from.rates, to.rates);
  move(from.first_moments, to.first_moments), move(from.second_moments, to.second_moments);
  move(from.schedule_rows, to.schedule_rows);
}

// Whether the backward kernel can take Adam's step on this weight. It must be the whole parameter,
// one network's, and in the layout and dtype that the kernel computes with.
bool can_update(const Tensor& weight, const Tensor& parameter, const Tensor& x) {
  return weight.data == parameter.data && weight.numel() == parameter.numel() && weight.ndim == 2 &&
         weight.is_contiguous() && weight.dtype == parameter.dtype &&
         weight.dtype == (x.is_double() ? DType::f64 : DType::f32);
}

// Takes the updates of the network's weights out of `rest`, if it has them all. A gradient that
// goes straight from this kernel to Adam is the whole gradient of a weight that no other kernel
// uses, so nothing later in the step can see that the weight has changed.
std::optional<Adam> take_updates(const MlpBackward& backward, Adam& rest) {
  Adam own, others = rest;
  own.schedule = rest.schedule;
  for (std::size_t layer = 0; layer < backward.grad_weights.size(); ++layer) {
    const auto found = std::find_if(others.grads.begin(), others.grads.end(), [&](const Tensor& g) {
      return g.data && g.data == backward.grad_weights[layer].data;
    });
    const std::size_t i = found - others.grads.begin();
    if (found == others.grads.end() ||
        !can_update(backward.in.network.weights[layer], others.parameters[i], backward.in.x)) {
      return std::nullopt;
    }
    move_update(others, i, own);
  }
  rest = others;
  return own;
}

Index bytes_of(const Tensor& slot) { return slot.numel() * item_size(slot.dtype); }

// The batch, if the step gains from phases, and otherwise 0. Threads do better to split a wide
// layer or a short batch by features, and a long batch or many adversaries into parts that stay in
// one cache.
Index batch_for_phases(const Step& step) {
  constexpr Index kFewestRows = 64, kMostRows = 256;
  constexpr Index kMostWeights = 300'000, kMostAdversaryWeights = 100'000;
  const auto weights_of = [](const Network& network) {
    Index total = 0;
    for (const Tensor& layer : network.weights) total += layer.numel();
    return total;
  };
  Index weights = 0, adversaries = 0;
  for (const Kernel& kernel : step.kernels) {
    if (const auto* p = std::get_if<MlpForward>(&kernel)) weights += weights_of(p->in.network);
    if (const auto* p = std::get_if<GuidanceLossForward>(&kernel))
      adversaries += weights_of(p->adversary);
  }
  const bool is_narrow =
      weights + adversaries <= kMostWeights && adversaries <= kMostAdversaryWeights;
  const Index batch = step.batch();
  return is_narrow && batch >= kFewestRows && batch <= kMostRows ? batch : 0;
}

class CpuProgram : public Program {
 public:
  explicit CpuProgram(Step step) : step_(std::move(step)), phases_(batch_for_phases(step_)) {
    for (std::size_t i = 0; i + 1 < step_.kernels.size(); ++i) {
      const auto* backward = std::get_if<MlpBackward>(&step_.kernels[i]);
      const auto& update =
          folded_.emplace_back(backward ? take_updates(*backward, step_.update()) : std::nullopt);
      phases_.add(step_.kernels[i], update ? &*update : nullptr);
    }
  }

  void begin(const Place&) override { row_ = 0; }

  void run(Index steps, const Place& place, const Callbacks& callbacks) override {
    using Clock = std::chrono::steady_clock;
    if (steps > step_.rows - row_) throw std::out_of_range("the tables have too few rows");
    for (const Index end = row_ + steps; row_ < end; ++row_) {
      for (const auto& [table, slot] : step_.inputs) {
        std::memcpy(slot.data, table.as<char>() + row_ * bytes_of(slot), bytes_of(slot));
      }
      const int threads = tuner_.threads(usable_threads(place.threads));
      const auto start = Clock::now();
      phases_.run(threads);
      if (step_.shared_gradients) callbacks.all_reduce();
      launch(step_.update(), threads);
      tuner_.record(std::chrono::duration<double>(Clock::now() - start).count());
      for (const auto& [table, slot] : step_.outputs) {
        std::memcpy(table.as<char>() + row_ * bytes_of(slot), slot.data, bytes_of(slot));
      }
    }
  }

  std::vector<std::vector<std::string>> describe() const override {
    std::vector<std::vector<std::string>> launches = phases_.describe();
    if (step_.shared_gradients) launches.push_back({"all_reduce"});
    launches.push_back({Adam::kName});
    return launches;
  }

 private:
  Step step_;
  std::deque<std::optional<Adam>> folded_;  // for each kernel, the update that it does as well
  Phases phases_;
  ThreadTuner tuner_;
  Index row_ = 0;
};

}  // namespace

std::unique_ptr<Program> compile(Step step, const Place&) {
  return std::make_unique<CpuProgram>(std::move(step));
}

}  // namespace lv
