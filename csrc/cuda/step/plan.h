// The launches that run a graph's nodes.
#pragma once

#include <optional>

#include "cuda/step/graph.h"

namespace lv::step {

// A launch of one of the step's kernels, or else a product for cuBLAS. A product with no factors
// stands for the sum of its `out` over the processes.
struct PlannedLaunch {
  Variant variant = Variant::tiles;
  int blocks = 0, shared_bytes = 0;
  LaunchArguments arguments = {};
  std::optional<Product> product;
  std::vector<std::string> jobs;
};

// With no nodes, there is one launch that runs no job.
std::vector<PlannedLaunch> plan(const Graph& graph, std::vector<Node> nodes);

}  // namespace lv::step
