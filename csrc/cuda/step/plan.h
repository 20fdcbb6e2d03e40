// The launches that run a graph's nodes.
#pragma once

#include <optional>

#include "cuda/step/graph.h"

namespace lv::step {

// A launch of one of the step's kernels, or else a product for cuBLAS, or the all-reduce.
struct PlannedLaunch {
  Variant variant = Variant::tiles;
  int blocks = 0, shared_bytes = 0;
  LaunchArguments arguments = {};
  std::optional<Product> product;
  bool is_all_reduce = false;
  std::vector<std::string> jobs;

  bool is_kernel() const { return !product && !is_all_reduce; }
};

// With no nodes, there is one launch that runs no job.
std::vector<PlannedLaunch> plan(const Graph& graph, std::vector<Node> nodes);

}  // namespace lv::step
