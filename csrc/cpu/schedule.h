// How threads share the MLP engine's work. No result depends on how many there are.
//
// Rows are independent until the weight gradients, so a thread takes an item through every layer
// while it is in its cache. With too few items for that, threads split each layer's features and
// meet after it. An item is one network of the group on one block of rows.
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
  // With fewer items than this for each thread, threads split each item.
  static constexpr Index kFewItems = 4;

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
  Index segments() const { return segments_; }
  Index chunks() const { return chunks_; }
  Range blocks_of(Index chunk) const { return share(blocks_, chunk, chunks_); }
  // Each segment but the first sums into a copy of all the gradients, of this many elements.
  Index copy_size() const { return round_up(net_.parameters, kBlock); }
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

  // An estimate of one group's forward pass on one thread.
  double nanoseconds(Index rows) const {
    return double(std::max<Index>(rows, 8)) * (net_.products + 24 * net_.hidden_lines) * sizeof(T) /
           (7.0 * kVectorBytes);
  }

  // Lays every strip of every dW end to end, weighted by cost, and gives each thread a range.
  template <class MakeItem>
  void sum_weight_gradients(Team team, Range groups, Range chunks, Index step, MakeItem item,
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
          const Range blocks = blocks_of(c);
          for (Index i = 0; i < blocks.size(); ++i) items[i] = item(g, blocks.begin + i);
          const Index each = chunks_ / segments_, segment = c / each;
          T* copy = segment > 0 ? copies + (segment - 1) * copy_size() : nullptr;
          net_.accumulate(items, blocks.size(), step, l, column, lines, {copy, c % each > 0});
        }
      });
    }
  }

 private:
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

  const Layers<T>& net_;
  const Index rows_, blocks_, segments_, chunks_;
  const int threads_;
};

}  // namespace lv
