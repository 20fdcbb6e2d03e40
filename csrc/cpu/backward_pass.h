// The MLP engine's backward pass over a whole batch, in the way that schedule.h describes.
//
// It goes in rounds of a few chunks of rows, whose panels stay in the cache. In each round a
// subteam, which is one thread or all of them, does three things in turn:
//   prepare_blocks   fills the lines that all groups share, if there are any
//   propagate        takes the deltas back through the layers, and adds up the weights' gradients
//   finish_blocks    sums the input's gradient over the groups, and hands it over
//
// A Job supplies what is particular to the op:
//   lines, prepare(rows, shared)        how many lines the groups share, and how they are filled
//   stages, start(item, stage, part)    what fills Item::input and the last layer's delta
//   reads(group, line)                  whether a group sees that line of the input
//   finish(item, lines)                 takes those lines of the input's gradient
#pragma once

#include "cpu/schedule.h"

namespace lv {

// Adds lines of one group's gradient of the input to `total`, which is group 0's own panel.
template <class T, class Job>
void add_input_gradient(const Job& job, const Item<T>& item, Range lines, T* total) {
  for (Index line = lines.begin; line < lines.end; ++line) {
    const bool reads = job.reads(item.group, line), first = item.group == 0;
    if (reads == first) continue;
    for_panel<T>({line, line + 1}, item.rows.size(), [&](Index i) LV_LAMBDA {
      store(total + i, first ? Vec<T>{} : load(total + i) + load(item.grad_input + i));
    });
  }
}

template <class T, class Job>
class BackwardPass {
 public:
  // `saved` holds Item::hidden for each group and block; if it is null, job.start computes that.
  // The first `grad_lines` lines of the input get a gradient.
  BackwardPass(const Layers<T>& net, const Schedule<T>& schedule, Job& job, T* saved,
               Index grad_lines)
      : net_(net), schedule_(schedule), job_(job), saved_(saved), grad_lines_(grad_lines) {
    const Index groups = net.groups;
    threads_work_alone_ = schedule.segments() % schedule.threads() == 0;
    const Index subteam = threads_work_alone_ ? 1 : schedule.threads();
    threads_own_groups_ = groups % subteam == 0 || groups >= Schedule<T>::kFewItems * subteam;
    round_chunks_ = threads_own_groups_ ? 1 : ceil_div(2 * subteam, groups * kChunk);
    round_blocks_ = least(round_chunks_ * kChunk, schedule.blocks());
    item_size_ = (net.input_lines + net.delta_lines + (saved ? 0 : net.hidden_lines)) * kBlock;
    const Index items_of_block = threads_own_groups_ ? subteam : groups;
    subteam_size_ =
        round_blocks_ * ((job.lines + groups * grad_lines) * kBlock + items_of_block * item_size_);
    subteams_ = schedule.threads() / subteam;

    // The deltas go back only as far as a gradient is wanted.
    layers_back_ = grad_lines > 0 ? net.depth() : 0;
    for (int l = 0; l < net.depth(); ++l) {
      if (!net.layers[l].grad_weight && !net.layers[l].grad_bias) continue;
      layers_back_ = std::max(layers_back_, net.depth() - 1 - l);
      copies_ = schedule.segments() - 1;
    }
  }

  void run() const {
    if (schedule_.blocks() == 0) return clear_gradients();
    const Index panels = subteams_ * subteam_size_, copy_size = schedule_.copy_size();
    T* const memory = static_cast<T*>(workspace(sizeof(T) * (panels + copies_ * copy_size)));
    T* const copies = memory + panels;
    parallel(schedule_.threads(), [&](Team team) {
      const Index chunks = schedule_.chunks();
      if (threads_work_alone_) {
        const Range own = team.share(chunks, chunks / schedule_.segments());
        run_rounds(Team{}, own, memory + team.rank * subteam_size_, copies);
      } else {
        run_rounds(team, {0, chunks}, memory, copies);
      }
      if (copies_ > 0) team.sync();
      for (Index i = 0; i < copies_; ++i) net_.add_copy(team, copies + i * copy_size);
    });
  }

 private:
  static constexpr Index kStripLines = 16;  // of the input's gradient, that a thread sums at once

  struct Round {
    Team subteam;
    Range chunks, blocks;
    T* panels;  // the shared lines of each block, then the input's gradients, and then the items
    T* copies;  // of the parameters' gradients
  };

  void run_rounds(Team subteam, Range chunks, T* panels, T* copies) const {
    for (Index first = chunks.begin; first < chunks.end; first += round_chunks_) {
      const Index end = least(chunks.end, first + round_chunks_);
      const Range blocks{schedule_.blocks_of(first).begin, schedule_.blocks_of(end - 1).end};
      const Round round{subteam, {first, end}, blocks, panels, copies};
      if (first > chunks.begin) subteam.sync();
      prepare_blocks(round);
      if (threads_own_groups_) {
        const Range mine = subteam.share(net_.groups);
        for (Index g = mine.begin; g < mine.end; ++g) propagate(round, Team{}, {g, g + 1});
        subteam.sync();
      } else {
        propagate(round, subteam, {0, net_.groups});
      }
      finish_blocks(round);
    }
  }

  void prepare_blocks(const Round& round) const {
    if (job_.lines == 0) return;
    const Range mine = round.subteam.share(round.blocks.size());
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Item<T> own = item(round, 0, round.blocks.begin + i);
      job_.prepare(own.rows, own.shared);
    }
    round.subteam.sync();
  }

  // `team` has the threads that share these groups.
  void propagate(const Round& round, Team team, Range groups) const {
    const auto run_stage = [&](Index i, Index, int stage, Part part) {
      const Item<T> own =
          item(round, groups.begin + i % groups.size(), round.blocks.begin + i / groups.size());
      if (stage < job_.stages) return job_.start(own, stage, part);
      const int l = net_.depth() - 1 - (stage - job_.stages);
      net_.backward(own, l, part.of(l > 0 ? net_.layers[l].in : grad_lines_));
    };
    schedule_.stages(team, groups.size() * round.blocks.size(), job_.stages + layers_back_,
                     run_stage);
    team.sync();
    const auto item_at = [&](Index group, Index block) { return item(round, group, block); };
    schedule_.sum_weight_gradients(team, groups, round.chunks, item_size_, item_at, round.copies);
  }

  void finish_blocks(const Round& round) const {
    const Index strips = ceil_div(grad_lines_, kStripLines);
    const Range mine = round.subteam.share(round.blocks.size() * strips);
    for (Index task = mine.begin; task < mine.end; ++task) {
      const Index block = round.blocks.begin + task / strips, line = task % strips * kStripLines;
      const Range lines{line, least(grad_lines_, line + kStripLines)};
      const Item<T> total = item(round, 0, block);
      for (Index g = 0; g < net_.groups; ++g) {
        add_input_gradient(job_, item(round, g, block), lines, total.grad_input);
      }
      job_.finish(total, lines);
    }
  }

  Item<T> item(const Round& round, Index group, Index block) const {
    const Index i = block - round.blocks.begin, grad_size = grad_lines_ * kBlock;
    T* const grad_inputs = round.panels + round_blocks_ * job_.lines * kBlock;
    T* const items = grad_inputs + round_blocks_ * net_.groups * grad_size;
    const Index owner = threads_own_groups_ ? round.subteam.rank : group;
    T* const input = items + (owner * round_blocks_ + i) * item_size_;
    T* const deltas = input + net_.input_lines * kBlock;
    T* const hidden =
        saved_ ? saved_ + (group * schedule_.blocks() + block) * net_.hidden_lines * kBlock
               : deltas + net_.delta_lines * kBlock;
    T* const grad_input = grad_inputs + (group * round_blocks_ + i) * grad_size;
    T* const shared = round.panels + i * job_.lines * kBlock;
    return {group, block, schedule_.rows(block), input, deltas, hidden, grad_input, shared};
  }

  void clear_gradients() const {
    for (const auto& layer : net_.layers) {
      if (layer.grad_weight) std::fill_n(layer.grad_weight, net_.groups * layer.out * layer.in, 0);
      if (layer.grad_bias) std::fill_n(layer.grad_bias, net_.groups * layer.out, 0);
    }
  }

  const Layers<T>& net_;
  const Schedule<T>& schedule_;
  Job& job_;
  T* const saved_;
  const Index grad_lines_;

  bool threads_work_alone_;  // each on whole segments of the batch
  bool threads_own_groups_;  // so that a group's deltas never leave one thread's cache
  Index round_chunks_, round_blocks_;
  Index item_size_, subteam_size_;  // in elements
  Index subteams_, copies_ = 0;
  int layers_back_;
};

}  // namespace lv
