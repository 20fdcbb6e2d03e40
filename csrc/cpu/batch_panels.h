// The panels of a whole batch, of at most one chunk. Threads fill them side by side, a few rows
// each, and then all read them for the weights' gradients.
#pragma once

#include "cpu/backward_pass.h"
#include "cpu/phased_network.h"

namespace lv {

// Whether `Layers<T>` reads the parameters where they lie, and so sees each step's values.
template <class T>
bool is_read_in_place(const Network& network) {
  const auto is_dense = [](const Tensor& t) {
    return !t || (t.dtype == dtype_of<T> && t.is_contiguous());
  };
  return std::all_of(network.weights.begin(), network.weights.end(), is_dense) &&
         std::all_of(network.biases.begin(), network.biases.end(), is_dense);
}

template <class T>
class BatchPanels {
 public:
  // `saved`, `grad_lines` and `shared_lines` are as for BackwardPass and its Job.
  BatchPanels(const Layers<T>& net, Index rows, T* saved, Index grad_lines, Index shared_lines)
      : net_(net),
        schedule_(net, rows, 1, 1),
        rows_(rows),
        saved_(saved),
        item_lines_(net.input_lines + net.delta_lines + (saved ? 0 : net.hidden_lines)),
        grad_lines_(grad_lines),
        shared_lines_(shared_lines),
        items_(new Line[net.groups * schedule_.blocks() * item_lines_]),
        grad_inputs_(new Line[net.groups * schedule_.blocks() * grad_lines]),
        shared_(new Line[schedule_.blocks() * shared_lines]) {}

  double nanoseconds() const { return 3 * net_.groups * schedule_.nanoseconds(rows_); }

  Item<T> item(Index group, Range rows) const {
    const Index block = rows.begin / kBlock, number = group * schedule_.blocks() + block;
    const auto at = [&](void* lines, Index line) {
      return static_cast<T*>(lines) + line * kBlock + rows.begin % kBlock;
    };
    T* const input = at(items_.get(), number * item_lines_);
    T* const deltas = input + net_.input_lines * kBlock;
    return {group,
            block,
            rows,
            input,
            deltas,
            saved_ ? at(saved_, number * net_.hidden_lines) : deltas + net_.delta_lines * kBlock,
            at(grad_inputs_.get(), number * grad_lines_),
            at(shared_.get(), block * shared_lines_)};
  }

  // Takes the rows back through every group, as BackwardPass takes a block.
  template <class Job>
  void backward(Job& job, Range rows, bool has_grad_input) const {
    const Item<T> total = item(0, rows);
    for (Index group = 0; group < net_.groups; ++group) {
      const Item<T> own = item(group, rows);
      for (int stage = 0; stage < job.stages; ++stage) job.start(own, stage, Part{});
      for (int l = net_.depth() - 1; l > 0; --l) net_.backward(own, l, {0, net_.layers[l].in});
      if (!has_grad_input) continue;
      net_.backward(own, 0, {0, grad_lines_});
      add_input_gradient(job, own, {0, grad_lines_}, total.grad_input);
    }
    if (has_grad_input) job.finish(total, {0, grad_lines_});
  }

  void sum_gradients(Team team) const {
    const auto whole = [&](Index group, Index block) { return item(group, schedule_.rows(block)); };
    schedule_.sum_weight_gradients(team, {0, net_.groups}, {0, 1}, item_lines_ * kBlock, whole,
                                   nullptr);
  }

 private:
  struct alignas(64) Line {
    T values[kBlock];
  };

  const Layers<T>& net_;
  const Schedule<T> schedule_;
  const Index rows_;
  T* const saved_;
  const Index item_lines_, grad_lines_, shared_lines_;
  const std::unique_ptr<Line[]> items_, grad_inputs_, shared_;
};

}  // namespace lv
