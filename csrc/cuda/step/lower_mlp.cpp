// The kernels of one network, and of a group of networks on one input.
#include "cuda/step/lowering.h"

namespace lv::step {
namespace {

std::vector<void*> key_of(const MlpInput& in) {
  std::vector<void*> key;
  for_each_tensor(in, [&](const Tensor& tensor) { key.push_back(tensor.data); });
  return key;
}

bool is_aligned(const Tensor& saved) {
  return reinterpret_cast<std::uintptr_t>(saved.data) % 16 == 0;
}

// Moves `width` values for each row and group between tensors and the engine's padded layout.
class Groups {
 public:
  Groups(Graph& graph, const Network& network, Index rows, Index width)
      : graph_(graph),
        rows_(rows),
        groups_(network.groups()),
        width_(width),
        pitch_(groups_ > 1 ? padded(width) : width),
        is_split_(splits_groups(network)) {}

  bool has_padding() const { return pitch_ > width_; }
  Array buffer() const { return graph_.buffer(rows_, groups_ * pitch_); }

  // The element of a tensor, for a map over the padded layout. The arguments are its strides.
  Value load(const Tensor& tensor, Index by_row, Index by_group, Index by_column) const {
    std::vector<int> offsets;
    for (Index c = 0; c < groups_ * pitch_; ++c) {
      offsets.push_back(small(c / pitch_ * by_group + least(c % pitch_, width_ - 1) * by_column));
    }
    const Array first{tensor.as<char>(), tensor.dtype, rows_, 1, by_row, 1};
    return graph_.load(graph_.columns_of(first, offsets));
  }

  // A new buffer that holds the value, and zeros in its padding.
  Array spread(Value value) const {
    if (has_padding()) {
      std::vector<double> is_real;
      for (Index c = 0; c < groups_ * pitch_; ++c) is_real.push_back(c % pitch_ < width_);
      value = where(element_of(graph_.constants(is_real)), value, 0);
    }
    const Array result = buffer();
    graph_.map(rows_, result.columns, {{result, value}});
    if (is_split_) graph_.nodes.back().tiling.columns = pitch_;
    return result;
  }

  // Copies a buffer to an array without padding, on the tiles that computed it.
  void gather(const Array& from, const Array& to) const {
    std::vector<int> columns;
    for (Index c = 0; c < to.columns; ++c)
      columns.push_back(small(c / width_ * pitch_ + c % width_));
    Node node = map_node(rows_, to.columns, {{to, element_of(graph_.columns_of(from, columns))}});
    node.reads = {Access::groups_of(from, width_, pitch_)};
    if (is_split_) node.tiling.columns = width_;
    graph_.add(node);
  }

 private:
  Graph& graph_;
  const Index rows_, groups_, width_, pitch_;
  const bool is_split_;
};

Groups outputs_of(Graph& graph, const MlpInput& in) {
  return {graph, in.network, in.x.size[0], in.network.outputs(in.network.depth() - 1)};
}
Groups inputs_of(Graph& graph, const MlpInput& in) {
  return {graph, in.network, in.x.size[0], in.x.size[1]};
}
Value mask_of(const Groups& inputs, const Tensor& mask) {
  return inputs.load(mask, 0, mask.stride[0], mask.stride[1]);
}

// With a mask each group has an input of its own, because a NaN would pass a weight of zero.
Array first_layer_input(Graph& graph, const MlpInput& in) {
  if (in.mask) {
    const Groups inputs = inputs_of(graph, in);
    const Value x = inputs.load(in.x, in.x.stride[0], 0, in.x.stride[1]);
    return inputs.spread(where(mask_of(inputs, in.mask), x, 0));
  }
  const Array x = graph.array(in.x);
  if (!in.classes) return graph.aligned(x);
  const Array input = graph.buffer(x.rows, in.network.inputs(0)), classes = graph.array(in.classes);
  graph.copy(x, input.column_range(0, x.columns));
  // One map for the codes of all columns, of which a table has many.
  std::vector<int> owners;
  std::vector<double> counts, firsts;
  for (int c = 0; c < classes.columns; ++c) {
    const Index first = owners.size(), end = first + in.counts[c];
    if (first > 1 << 24) throw Unsupported("a network reads more than 2^24 classes");
    owners.resize(end, c), counts.resize(end, in.counts[c]), firsts.resize(end, first);
  }
  const Array labels = classes.columns > 1
                           ? graph.columns_of(classes, owners)
                           : classes.with_shape(x.rows, owners.size(), classes.pitch, 0);
  const Value code = apply(Operation::one_hot, 0, graph.load(labels), graph.by_column(counts),
                           graph.by_column(firsts));
  graph.map(x.rows, owners.size(), {{input.column_range(x.columns, owners.size()), code}});
  return input;
}

}  // namespace

NetworkPass& Lowering::add_forward_pass(const MlpInput& in, const Array& out, const Tensor& saved) {
  NetworkPass::Options options;
  options.has_input_for_each_group = bool(in.mask), options.out = out;
  if (!graph_.scope.is_step) options.saved = saved;
  const NetworkPass pass(graph_, parameters_, in.network, first_layer_input(graph_, in), options);
  networks_.erase(key_of(in));
  return networks_.emplace(key_of(in), pass).first->second;
}

void Lowering::lower(const MlpForward& p) {
  const Groups outputs = outputs_of(graph_, p.in);
  const Array out = graph_.array(p.out);
  if (out.dtype != graph_.dtype && graph_.scope.is_step)
    throw Unsupported("a network's input has another dtype than the model");
  if (!is_aligned(p.saved)) throw Unsupported("saved is not aligned to 16 bytes");
  const bool is_direct = out.dtype == graph_.dtype && !outputs.has_padding();
  const NetworkPass& pass = add_forward_pass(p.in, is_direct ? out : Array{}, p.saved);
  if (!is_direct) outputs.gather(pass.output(), out);
}

void Lowering::lower(const MlpBackward& p) {
  if (!graph_.scope.is_step) {
    // A single call computes again whatever it needs of the forward pass and `saved` lacks. That is
    // all of it if a hook has moved `saved` to where products cannot read it.
    add_forward_pass(p.in, {}, is_aligned(p.saved) ? p.saved : Tensor{});
    const auto is_done = [&](const Node& node) {
      return p.saved && touches(node.writes, Access::of(p.saved));
    };
    std::vector<Node>& nodes = graph_.nodes;
    nodes.erase(std::remove_if(nodes.begin(), nodes.end(), is_done), nodes.end());
  }
  const Groups inputs = inputs_of(graph_, p.in), outputs = outputs_of(graph_, p.in);
  const Index groups = p.in.network.groups(), *const strides = p.grad_out.stride;
  Array grad_out = graph_.array(p.grad_out);
  if (groups > 1 && (outputs.has_padding() || !graph_.is_aligned(grad_out))) {
    grad_out = outputs.spread(outputs.load(p.grad_out, strides[0], strides[1], strides[2]));
  }

  const Array grad_x = graph_.array(p.grad_x);
  Array grad_input = grad_x;
  if (grad_x && p.in.mask) {
    grad_input = inputs.buffer();
  } else if (grad_x && grad_x.dtype != graph_.dtype) {
    grad_input = graph_.buffer(grad_x.rows, grad_x.columns);
  }
  forward_pass(networks_, key_of(p.in))
      .backward(grad_out, grad_input, p.grad_weights, p.grad_biases);
  if (grad_x && p.in.mask) {
    const Array each = inputs.spread(where(mask_of(inputs, p.in.mask), graph_.load(grad_input), 0));
    grad_input = grad_x.dtype == graph_.dtype ? grad_x : graph_.buffer(grad_x.rows, grad_x.columns);
    graph_.sum(each.column_range(0, grad_x.columns), groups, each.columns / groups, grad_input);
  }
  if (grad_input.data != grad_x.data) graph_.copy(grad_input, grad_x);
}

}  // namespace lv::step
