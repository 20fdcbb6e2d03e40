// How a block's threads stand on a job's tile, and what the job then needs of the block.
#pragma once

#include "cuda/step/graph.h"

namespace lv::step {

constexpr Index kTensorRows = 16, kTensorColumns = 32;  // of one warp's part of a direct layer

inline int bits_over(Index n) { return n <= 1 ? 0 : 64 - __builtin_clzll(n - 1); }
inline int bits_under(Index n) { return n <= 1 ? 0 : 63 - __builtin_clzll(n); }

// What a job needs of a block.
struct Needs {
  Index scratch_bytes = 0;
  Index threads = kThreads;
  bool has_barriers = false;
  int slot_width = 0;  // of a map
};

// Each sets the job's thread layout for the node's largest tile.
Needs lay_out(LayerJob& job, const Node& node, const Tiling& tile, const Graph& graph);
Needs lay_out(GradientJob& job, const Node& node, const Tiling& tile, const Graph& graph);
Needs lay_out(SumJob& job, const Node& node, const Tiling& tile, const Graph& graph);
Needs lay_out(UpdateJob& job, const Node& node, const Tiling& tile, const Graph& graph);
Needs lay_out(CategoricalLossJob& job, const Node& node, const Tiling& tile, const Graph& graph);
inline Needs lay_out(PackJob& job, const Node& node, const Tiling&, const Graph&) {
  job.column_bits = bits_over(node.tiling.columns);
  return {};
}
inline Needs lay_out(WarpJob&, const Node&, const Tiling&, const Graph&) { return {}; }
inline Needs lay_out(GuidanceLossJob&, const Node&, const Tiling& tile, const Graph&) {
  return {0, tile.rows * tile.columns};
}

}  // namespace lv::step
