// A job as the planner holds it, before it has a place in a launch.
#pragma once

#include <variant>

#include "cuda/step/expression.h"

namespace lv::step {

struct Map {
  std::vector<Store> stores;
};

// The sum of the shared gradients over the processes.
struct AllReduce {};

struct Tiling {
  Index rows = 0, columns = 0;
};

// Lowering fills in the job's memory and formula; its thread layout follows from the tiling.
struct Node {
  using Work = std::variant<Map, SumJob, PackJob, LayerJob, GradientJob, UpdateJob,
                            CategoricalLossJob, GuidanceLossJob, WarpJob, Product, AllReduce>;

  JobKind kind;
  Work work;
  Index rows, columns;
  std::vector<Access> reads, writes;
  Index groups = 1;       // a parameter's, each with tiles of its own
  Index parts = 1;        // of the batch, over each of which a gradient has tiles of its own
  Tiling tiling = {};     // a size that lowering leaves at 0 is chosen in tiling.cpp
  bool flexible = false;  // whether it may take the tiling of a track that it joins

  // Whether it is left to torch, which runs it between two of our launches.
  bool is_torchs() const { return as<Product>() || as<AllReduce>(); }

  template <class Job>
  Job* as() {
    return std::get_if<Job>(&work);
  }
  template <class Job>
  const Job* as() const {
    return std::get_if<Job>(&work);
  }
};

inline Node map_node(Index rows, Index columns, std::vector<Store> stores) {
  Node node{JobKind::map, Map{}, rows, columns, {}, {}};
  std::set<const Expression*> seen;
  for (Store& store : stores) {
    store.target = store.target.collapsed();
    node.writes.push_back(Access::groups_of(store.target, store.summed ? kSummedColumns : 1, 1));
    for_each_expression(store.value, seen, [&](const Expression& expression) {
      // Lowering has made sure that the step never writes what it gathers from.
      if (expression.source && !expression.source.row_numbers) {
        node.reads.push_back(Access::elements_of(expression.source));
      }
    });
  }
  node.work = Map{std::move(stores)};
  return node;
}

// Calls found(a, b) for each pair of accesses that forces `later` to run after `earlier`.
template <class Found>
void for_each_hazard(const Node& earlier, const Node& later, Found found) {
  const auto compare = [&](const std::vector<Access>& first, const std::vector<Access>& second) {
    for (const Access& a : first) {
      for (const Access& b : second) {
        if (overlap(a, b)) found(a, b);
      }
    }
  };
  compare(earlier.writes, later.reads), compare(earlier.writes, later.writes);
  compare(earlier.reads, later.writes);
}

inline bool touches(const std::vector<Access>& accesses, const Access& access) {
  return std::any_of(accesses.begin(), accesses.end(),
                     [&](const Access& other) { return overlap(other, access); });
}

}  // namespace lv::step
