// The planner's choices by shape: which engine runs a product, and how each job is cut into tiles.
// A step's thresholds were timed on an H100, and a single call's are inferred from them.
#pragma once

#include "cuda/step/graph.h"

namespace lv::step {

// The two engines on tensor cores are those of direct_product.cuh and staged_product.cuh.
enum class Engine { multiply_add, direct, staged, cublas };

bool is_for_cublas(const Graph& graph, Index rows, Index depth, Index columns);
Engine engine_for(const Graph& graph, Index rows, Index depth, Index columns);
// For a layer of several groups with `weights` each. Each is a tile of its own if they are `split`.
Engine engine_for_groups(const Graph& graph, Index rows, Index groups, Index weights, bool split);
// As `most_rows` in kernels.h.
Index most_rows_in_call(const Device& device, Index groups, const std::vector<Index>& widths,
                        bool is_guidance);
inline int tf32_terms(const Graph& graph) { return graph.scope.allow_tf32 ? 1 : 3; }
// Whether a group of networks is too large for one block to take its rows through all of them.
bool splits_groups(const Network& network);

// How the gradients that do not go to cuBLAS are computed.
struct GradientPlan {
  Engine engine;
  Index part_depth;  // rows of the batch that one block sums over
};
GradientPlan gradient_plan(const Graph& graph, Index batch, Index outputs);

// Gives each node the tiling that it would have by itself.
void choose_tilings(const Graph& graph, std::vector<Node>& nodes);
// Whether a flexible node should rather take this tiling than wait for another launch.
bool accepts(const Node& node, const Tiling& tiling);

}  // namespace lv::step
