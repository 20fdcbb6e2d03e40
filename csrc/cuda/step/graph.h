// The nodes of a step, in an order in which they could run, and the means to add them.
#pragma once

#include "cuda/step/device.h"
#include "cuda/step/node.h"

namespace lv::step {

// A shape seen as a matrix: its first axis is the rows, or else it is a single row.
struct Domain {
  Tensor shape;
  Index rows, columns;
};

// What the planner must know of a step, or of a single call, besides its kernels.
struct Scope {
  bool is_step = false;      // or else a single call, whose memory is of another kind (device.h)
  DType dtype = DType::f32;  // of all arithmetic
  Index batch = 0;
  bool allow_tf32 = false;
  // These three outlive the work. The parameters are those whose gradients it computes.
  Tensors parameters, state, outputs;
  std::vector<Link> inputs;
  Index table_rows = 0;
};

class Graph {
 public:
  Graph(Scope scope, const Device& device, Memory& memory);

  const Scope scope;
  const Device& device;
  Memory& memory;
  const DType dtype;  // the scope's
  std::vector<Node> nodes;
  std::vector<Node> preamble;  // runs before the first step of each run

  // Working memory. Its rows can be read four elements at a time, unless it is `dense`.
  Array buffer(Index rows, Index columns, bool dense = false) const;
  // Makes sure that a part of a buffer is zero wherever no other node writes it.
  void clear(const Array& part);
  Array constants(const std::vector<double>& row) const;
  // A constant for each column of a map.
  Value by_column(const std::vector<double>& values) const;
  // The array's columns, picked by number.
  Array columns_of(const Array& array, const std::vector<int>& columns) const;

  // The best domain for work on tensors that broadcast to `shape`.
  Domain domain(const Tensor& shape, const Tensors& operands = {}) const;
  static Domain by_rows(const Tensor& shape);
  Array array(const Tensor& tensor, const Domain& domain, Align align = Align::trailing) const;
  Array array(const Tensor& tensor) const { return array(tensor, by_rows(tensor)); }
  Array flat(const Tensor& tensor) const { return array(tensor, {tensor, 1, tensor.numel()}); }
  // The array itself if jobs other than maps can read it, and otherwise a copy that they can.
  Array readable(const Array& array);
  // The same for products, which read four elements at a time.
  Array aligned(const Array& array);
  bool is_aligned(const Array& array) const;

  // The element of an array, for a map over the array's own rows and columns.
  Value load(const Array& array) const;
  Value load(const Tensor& tensor, const Domain& domain, Align align = Align::trailing) const {
    return load(array(tensor, domain, align));
  }

  void add(Node node);
  // Adds left @ right for cuBLAS, and returns the result. Each factor may be transposed first.
  Array product(const Array& left, bool transposes_left, const Array& right, bool transposes_right);
  void map(Index rows, Index columns, std::vector<Store> stores);
  void copy(const Array& from, const Array& to);
  // out(r, c) = the sum of `count` elements, `stride` apart, of which in(r, c) is the first.
  void sum(const Array& in, Index count, Index stride, const Array& out);
  // A map that also sums `value` into `out`: over nothing, over each row or over the whole domain.
  void map_and_reduce(const Domain& domain, std::vector<Store> stores, Value value,
                      const Tensor& out);

  bool is_written(const Access& access) const;  // by the nodes so far
  // What the step leaves for others to read.
  std::vector<Access> results() const;
  void remove_unused_work();

 private:
  // What maps read in place of an array: a result that is cheap to compute again, or a copy of it.
  struct Definition {
    Store store;
    std::vector<Access> uses;  // the target, and what the value is computed from
  };

  std::vector<Definition> definitions_;
  std::vector<Access> shared_;  // memory whose first axis is not the batch, whatever its size
};

}  // namespace lv::step
