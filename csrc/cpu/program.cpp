// A step on the CPU: its kernels in order, with Adam folded into the networks' backward passes.
#include "program.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>

#include "cpu/cpu.h"
#include "cpu/pace.h"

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

class CpuProgram : public Program {
 public:
  explicit CpuProgram(Step step) : step_(std::move(step)) {
    Adam& update = step_.update();
    for (const Kernel& kernel : step_.kernels) {
      const auto* backward = std::get_if<MlpBackward>(&kernel);
      folded_.push_back(backward ? take_updates(*backward, update) : std::nullopt);
    }
  }

  void begin(const Place&) override { row_ = 0; }

  void run(Index steps, const Place& place, const Multiply&) override {
    using Clock = std::chrono::steady_clock;
    if (steps > step_.rows - row_) throw std::out_of_range("the tables have too few rows");
    Place paced;
    for (const Index end = row_ + steps; row_ < end; ++row_) {
      for (const auto& [table, slot] : step_.inputs) {
        std::memcpy(slot.data, table.as<char>() + row_ * bytes_of(slot), bytes_of(slot));
      }
      paced.threads = pace_.threads(usable_threads(place.threads));
      const auto start = Clock::now();
      for (std::size_t i = 0; i < step_.kernels.size(); ++i) {
        if (folded_[i]) {
          launch(std::get<MlpBackward>(step_.kernels[i]), *folded_[i], paced.threads);
        } else {
          lv::run(step_.kernels[i], paced);
        }
      }
      pace_.record(std::chrono::duration<double>(Clock::now() - start).count());
      for (const auto& [table, slot] : step_.outputs) {
        std::memcpy(table.as<char>() + row_ * bytes_of(slot), slot.data, bytes_of(slot));
      }
    }
  }

  std::vector<std::vector<std::string>> describe() const override {
    std::vector<std::vector<std::string>> launches;
    for (std::size_t i = 0; i < step_.kernels.size(); ++i) {
      launches.push_back({std::visit([](const auto& p) { return p.kName; }, step_.kernels[i])});
      if (folded_[i]) launches.back().push_back("adam");
    }
    return launches;
  }

 private:
  Step step_;
  std::vector<std::optional<Adam>> folded_;  // for each kernel, the update that it does as well
  Pace pace_;
  Index row_ = 0;
};

}  // namespace

std::unique_ptr<Program> compile(Step step, const Place&) {
  return std::make_unique<CpuProgram>(std::move(step));
}

}  // namespace lv
