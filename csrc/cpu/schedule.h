// How threads share the MLP engine's work. No result depends on how many there are.
//
// Rows are independent until the weight gradients, so a thread takes an item through every layer
// while it is in its cache. With too few items for that, threads split each layer's features and
// meet after it.
//
// Weight gradients are summed chunk by chunk within a segment of the batch, and then over the
// segments, whose number depends on the shape alone. If threads can take whole segments, no panel
// ever moves between their caches. Otherwise they work on the same blocks, and split dW by tile.
#pragma once

#include "cpu/network.h"

namespace lv {

template <class T>
class Schedule {
 public:
  // `passes` is the work in forward passes.
  Schedule(const Layers<T>& net, Index rows, int threads, int passes)
      : net_(net),
        rows_(rows),
        blocks_(ceil_div(rows, kBlock)),
        segments_(count_segments()),
        chunks_(round_up(ceil_div(blocks_, kChunk), segments_)),
        threads_(team_size(threads, passes * net.groups * nanoseconds(rows))) {}

  int threads() const { return threads_; }
  Index blocks() const { return blocks_; }
  Range rows(Index block) const { return {block * kBlock, least(rows_, (block + 1) * kBlock)}; }
  // The most items that `stages` has under way at once.
  Index slots() const { return kFewItems * threads_; }

  // Calls body(item, slot, stage, part) for every stage of every item, in order. Items under way
  // together have different slots.
  template <class Body>
  void stages(Team team, Index items, int count, Body body) const {
    const bool even = items % team.size == 0 && (rows_ - 1) % kBlock >= kBlock * 3 / 4;
    const bool wide = nanoseconds(least(rows_, kBlock)) > 1500 * net_.depth();
    if (team.size == 1 || items >= kFewItems * team.size || even || !wide) {
      const Range mine = team.share(items);
      for (Index item = mine.begin; item < mine.end; ++item) {
        for (int stage = 0; stage < count; ++stage) body(item, team.rank, stage, Part{});
      }
      return;
    }
    const Index parts = least<Index>(team.size, ceil_div(net_.widest, 2 * kTileRows));
    const Range mine = team.share(items * parts);
    for (int stage = 0; stage < count; ++stage) {
      if (stage > 0) team.sync();
      for (Index task = mine.begin; task < mine.end; ++task) {
        body(task % items, task % items, stage, Part{task / items, parts});
      }
    }
  }

  // The backward pass, a wave of chunks at a time. For each block it calls
  //   job.prepare(rows, shared)  to fill the job.lines lines that all groups share, if any
  //   job.start(item, stage, part)  for stage < job.stages, to fill Item::input and the last delta
  //   job.finish(item, lines)  with the input's gradient, summed over the groups, in that item
  // `saved` holds Item::hidden for each group and block; if null, job.start computes it.
  // job.reads(group, line) says whether a group sees one of the first `grad_lines` inputs, the
  // ones whose gradient is wanted.
  template <class Job>
  void backward(Job& job, T* saved, Index grad_lines) const {
    int steps_back = grad_lines > 0 ? net_.depth() : 0;  // only as far as a gradient is wanted
    bool learns = false;
    for (int l = 0; l < net_.depth(); ++l) {
      if (!net_.layers[l].grad_weight && !net_.layers[l].grad_bias) continue;
      learns = true, steps_back = std::max(steps_back, net_.depth() - 1 - l);
    }
    if (rows_ == 0) return clear_gradients();

    const bool apart = segments_ % threads_ == 0;
    const Index groups = net_.groups, crew_size = apart ? 1 : threads_;
    // Whole groups to each thread, so that their deltas never leave its cache.
    const bool by_group = groups % crew_size == 0 || groups >= kFewItems * crew_size;
    const Index wave = by_group ? 1 : ceil_div(2 * crew_size, groups * kChunk);
    const Index places = least(wave * kChunk, blocks_), owners = by_group ? crew_size : groups;
    const Index item_lines = net_.input_lines + net_.delta_lines + (saved ? 0 : net_.hidden_lines);
    const Index step = item_lines * kBlock, grad_step = grad_lines * kBlock;
    const Index crew_memory = places * (job.lines * kBlock + groups * grad_step + owners * step);
    const Index all_memory = threads_ / crew_size * crew_memory, copies = learns * (segments_ - 1);
    T* const memory = static_cast<T*>(workspace(sizeof(T) * (all_memory + copies * copy_size())));

    parallel(threads_, [&](Team team) {
      const Team crew = apart ? Team{} : team;
      const Range own = apart ? team.share(chunks_, chunks_ / segments_) : Range{0, chunks_};
      T* const shared = memory + (apart ? team.rank * crew_memory : 0);
      T* const grad_inputs = shared + places * job.lines * kBlock;
      T* const scratch = grad_inputs + places * groups * grad_step;
      for (Index first = own.begin; first < own.end; first += wave) {
        const Range chunks{first, least(own.end, first + wave)};
        const Range blocks{chunk(first).begin, chunk(chunks.end - 1).end};
        const auto item = [&](Index group, Index block) {
          const Index i = block - blocks.begin;
          T* input = scratch + ((by_group ? crew.rank : group) * places + i) * step;
          T* deltas = input + net_.input_lines * kBlock;
          T* hidden = saved ? saved + (group * blocks_ + block) * net_.hidden_lines * kBlock
                            : deltas + net_.delta_lines * kBlock;
          return Item<T>{group,
                         block,
                         rows(block),
                         input,
                         deltas,
                         hidden,
                         grad_inputs + (group * places + i) * grad_step,
                         shared + i * job.lines * kBlock};
        };
        const auto sweep = [&](Team hands, Range some) {
          const int depth = net_.depth(), count = job.stages + steps_back;
          stages(hands, some.size() * blocks.size(), count,
                 [&](Index i, Index, int stage, Part part) {
                   const Item<T> it =
                       item(some.begin + i % some.size(), blocks.begin + i / some.size());
                   const int l = depth - 1 - (stage - job.stages);
                   if (stage < job.stages) return job.start(it, stage, part);
                   net_.backward(it, l, part.of(l > 0 ? net_.layers[l].in : grad_lines));
                 });
          hands.sync();
          accumulate(hands, some, chunks, step, item, memory + all_memory);
        };

        if (first > own.begin) crew.sync();
        if (job.lines > 0) {
          const Range mine = crew.share(blocks.size());
          for (Index b = blocks.begin + mine.begin; b < blocks.begin + mine.end; ++b) {
            job.prepare(rows(b), item(0, b).shared);
          }
          crew.sync();
        }
        if (by_group) {
          const Range mine = crew.share(groups);
          for (Index g = mine.begin; g < mine.end; ++g) sweep(Team{}, {g, g + 1});
          crew.sync();
        } else {
          sweep(crew, {0, groups});
        }
        const Index strips = ceil_div(grad_lines, kStrip);
        const Range mine = crew.share(blocks.size() * strips);
        for (Index task = mine.begin; task < mine.end; ++task) {
          const Index block = blocks.begin + task / strips, line = task % strips * kStrip;
          const Range lines{line, least(grad_lines, line + kStrip)};
          const Item<T> total = item(0, block);
          for (Index g = 0; g < groups; ++g) {
            add_input_gradient(job, item(g, block), lines, total.grad_input);
          }
          job.finish(total, lines);
        }
      }
      if (copies > 0) team.sync();
      for (Index i = 0; i < copies; ++i) net_.add_copy(team, memory + all_memory + i * copy_size());
    });
  }

  // An estimate of one group's forward pass on one thread.
  double nanoseconds(Index rows) const {
    return double(std::max<Index>(rows, 8)) * (net_.products + 24 * net_.hidden_lines) * sizeof(T) /
           (7.0 * kVectorBytes);
  }

  // `total` is group 0's own panel.
  template <class Job>
  static void add_input_gradient(const Job& job, const Item<T>& item, Range lines, T* total) {
    for (Index line = lines.begin; line < lines.end; ++line) {
      const bool reads = job.reads(item.group, line), first = item.group == 0;
      if (reads == first) continue;
      for_panel<T>({line, line + 1}, item.rows.size(), [&](Index i) LV_LAMBDA {
        store(total + i, first ? Vec<T>{} : load(total + i) + load(item.grad_input + i));
      });
    }
  }

  // Lays every strip of every dW end to end, weighted by cost, and gives each thread a stretch.
  template <class MakeItem>
  void accumulate(Team team, Range groups, Range chunks, Index step, MakeItem item,
                  T* copies) const {
    const auto for_strips = [&](auto visit) {
      for (int l = 0; l < net_.depth(); ++l) {
        const auto& layer = net_.layers[l];
        const Index columns = layer.grad_weight ? layer.multiplied : layer.grad_bias != nullptr;
        for (Index column = 0; column < columns; column += kBlock) {
          visit(l, column, 1 + ceil_div(least(kBlock, columns - column), kLanes<T>) * 2);
        }
        for (Index column = layer.multiplied; layer.grad_weight && column < layer.in;
             column += kBlock) {
          visit(l, column, 2);
        }
      }
    };
    Index total = 0, at = 0;
    for_strips([&](int l, Index, Index cost) { total += cost * net_.layers[l].out; });
    const Range mine = team.share(total * groups.size());
    for (Index g = groups.begin; g < groups.end; ++g) {
      for_strips([&](int l, Index column, Index cost) {
        const Index out = net_.layers[l].out;
        const auto cut = [&](Index point) {
          return least(out, round_up(std::max<Index>(point - at, 0), cost * kTileRows) / cost);
        };
        const Range lines{cut(mine.begin), cut(mine.end)};
        at += cost * out;
        for (Index c = chunks.begin; c < chunks.end && lines.size() > 0; ++c) {
          Item<T> items[kChunk];
          const Range blocks = chunk(c);
          for (Index i = 0; i < blocks.size(); ++i) items[i] = item(g, blocks.begin + i);
          const Index each = chunks_ / segments_, segment = c / each;
          T* copy = segment > 0 ? copies + (segment - 1) * copy_size() : nullptr;
          net_.accumulate(items, blocks.size(), step, l, column, lines, {copy, c % each > 0});
        }
      });
    }
  }

 private:
  static constexpr Index kFewItems = 4, kStrip = 16;

  Range chunk(Index i) const { return share(blocks_, i, chunks_); }
  Index copy_size() const { return round_up(net_.parameters, kBlock); }

  // A power of two. Each further segment takes a copy of the gradients, so there are few enough
  // that the copies cost little beside the products, and less memory than the deltas would.
  Index count_segments() const {
    const Index room = rows_ * net_.delta_lines * net_.groups / 2;
    Index n = 1;
    while (n < 16 && 2 * n * n <= ceil_div(blocks_, kChunk) &&
           (2 * n - 1) * net_.parameters <= room)
      n *= 2;
    return n;
  }

  void clear_gradients() const {
    for (const auto& layer : net_.layers) {
      if (layer.grad_weight) std::fill_n(layer.grad_weight, net_.groups * layer.out * layer.in, 0);
      if (layer.grad_bias) std::fill_n(layer.grad_bias, net_.groups * layer.out, 0);
    }
  }

  const Layers<T>& net_;
  const Index rows_, blocks_, segments_, chunks_;
  const int threads_;
};

}  // namespace lv
