#include "cuda/step/parameters.h"

#include "cuda/step/tiling.h"

namespace lv::step {
namespace {

// Only the number of a contiguous tensor's elements matters, so it can take any three axes.
Tensor shaped(const Tensor& tensor, Index groups, Index rows, Index columns) {
  small(groups * rows * columns);
  return {tensor.data, tensor.dtype, 3, {groups, rows, columns}, {rows * columns, columns, 1}};
}

Matrix matrix_of(const Tensor& contiguous) {
  return {contiguous.data, small(contiguous.size[2]),
          small(contiguous.size[1] * contiguous.size[2])};
}

UpdateJob& update_of(Node& node) {
  GradientJob* const gradient = node.as<GradientJob>();
  return gradient ? gradient->update : *node.as<UpdateJob>();
}

Node update_node(const Tensor& three_axes) {
  const Index* const size = three_axes.size;
  return {JobKind::update, UpdateJob{}, size[1], size[2], {}, {}, size[0]};
}

void set_kept(Node& node, const Array& kept) {
  if (kept) update_of(node).kept = {kept.data, 0, small(kept.pitch)};
}

// The copies that are not the parameter itself, for a node that writes them.
std::pair<Matrix, Matrix> copies_for(Node& node, const Packed& packed) {
  const Index outputs = padded(packed.outputs()), inputs = padded(packed.inputs());
  Matrix copy, transposed;
  if (packed.padded && packed.padded.data != packed.source.data) {
    copy = packed.padded.matrix(packed.kind == Packed::Kind::biases ? inputs : outputs * inputs);
    node.writes.push_back(Access::anywhere(packed.padded));
  }
  if (packed.transposed) {
    transposed = packed.transposed.matrix(packed.kind == Packed::Kind::own_inputs ? inputs * outputs
                                                                                  : outputs);
    node.writes.push_back(Access::anywhere(packed.transposed));
  }
  return {copy, transposed};
}

Node packing_node(const Packed& packed) {
  const Tensor& source = packed.source;
  const Index rows = packed.kind == Packed::Kind::biases ? 1 : padded(packed.outputs());
  Node node{JobKind::pack,        {}, rows,           padded(packed.inputs()),
            {Access::of(source)}, {}, packed.groups()};
  PackJob job{};
  job.source = source.data, job.dtype = source.dtype;
  job.group_stride = source.stride[0], job.row_stride = source.stride[1],
  job.column_stride = source.stride[2];
  job.rows = small(packed.outputs()), job.columns = small(packed.inputs());
  job.kept = packed.kept.matrix();
  std::tie(job.padded, job.transposed) = copies_for(node, packed);
  node.work = job;
  return node;
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.data == b.data && std::equal(a.size, a.size + 3, b.size);
}

}  // namespace

Tensor with_three_axes(const Tensor& tensor, bool is_bias) {
  Tensor result = tensor;
  result.ndim = 3;
  const bool has_groups = tensor.ndim == (is_bias ? 2 : 3);
  const int axes[] = {has_groups ? 0 : -1, is_bias ? -1 : tensor.ndim - 2, tensor.ndim - 1};
  for (int d = 0; d < 3; ++d) {
    result.size[d] = axes[d] < 0 ? 1 : tensor.size[axes[d]];
    result.stride[d] = axes[d] < 0 ? 0 : tensor.stride[axes[d]];
  }
  return result;
}

// Adam keeps one set of copies current: the first, of a whole parameter as it lies in memory.
bool Parameters::is_persistent(const Tensor& source) const {
  const Access access = Access::of(source);
  const auto meets = [&](const Tensor& other) { return overlap(Access::of(other), access); };
  const auto is_other_parameter = [&](const Tensor& other) {
    return meets(other) && (other.data != source.data || other.numel() != source.numel());
  };
  const auto has_copies = [&](const Packed& other) {
    return other.persistent && meets(other.source);
  };
  const Tensors &state = graph_.scope.state, &parameters = graph_.scope.parameters;
  return graph_.scope.is_step && source.is_contiguous() && source.dtype == graph_.dtype &&
         !graph_.is_written(access) && std::none_of(state.begin(), state.end(), meets) &&
         std::none_of(parameters.begin(), parameters.end(), is_other_parameter) &&
         std::none_of(packed_.begin(), packed_.end(), has_copies);
}

Packed& Parameters::pack(const Tensor& source, Packed::Kind kind, const Array& kept) {
  const Index groups = source.size[0], outputs = source.size[1], inputs = source.size[2];
  const bool is_plain = source.is_contiguous() && source.dtype == graph_.dtype;
  for (Packed& other : packed_) {
    if (is_plain && other.persistent && is_same_view(other.source, source) && other.kind == kind &&
        other.kept == kept)
      return other;
  }
  Packed& packed = packed_.emplace_back(Packed{source, kind, kept, is_persistent(source)});
  const Index rows = kind == Packed::Kind::biases ? 1 : groups * padded(outputs);
  const Array itself{
      source.as<char>(), source.dtype, rows, groups * outputs * inputs / rows, inputs, 1};
  if (is_plain && !kept && graph_.is_aligned(itself) &&
      (kind == Packed::Kind::biases || outputs % 4 == 0)) {
    packed.padded = itself;
  } else {
    packed.padded =
        graph_.buffer(rows, (kind == Packed::Kind::biases ? groups : 1) * padded(inputs));
    if (!packed.persistent) graph_.add(packing_node(packed));
  }
  return packed;
}

const Array& Parameters::transposed(Packed& packed, char* place) {
  if (!packed.transposed) {
    const bool apart = packed.kind == Packed::Kind::own_inputs;
    const Index rows = (apart ? packed.groups() : 1) * padded(packed.inputs()),
                columns = (apart ? 1 : packed.groups()) * padded(packed.outputs());
    packed.transposed = place ? Array{place, graph_.dtype, rows, columns, columns, 1}
                              : graph_.buffer(rows, columns);
    if (packed.persistent) return packed.transposed;
    // One job makes both copies, unless this one is to outlast the other.
    const auto makes_padded = [&](const Node& node) {
      return node.as<PackJob>() && node.as<PackJob>()->padded.data == packed.padded.data;
    };
    const auto found = std::find_if(graph_.nodes.begin(), graph_.nodes.end(), makes_padded);
    if (found != graph_.nodes.end() && !place) {
      *found = packing_node(packed);
    } else {
      Packed only_transposed = packed;
      only_transposed.padded = {};
      graph_.add(packing_node(only_transposed));
    }
  }
  return packed.transposed;
}

void Parameters::add_gradient(const Gradient& gradient) {
  const auto& [deltas, inputs, deltas_group, inputs_group, scale, kept, out] = gradient;
  if (out.dtype != graph_.dtype) throw Unsupported("a gradient has another dtype than the model");
  const Index batch = inputs.rows;
  Node node = update_node(out);  // which finishes the gradient
  if (node.groups == 1 && deltas.varies_by_row() &&
      is_for_cublas(graph_, batch, node.rows, node.columns)) {
    const Array product = graph_.product(deltas.column_range(0, padded(node.rows)), true,
                                         inputs.column_range(0, padded(node.columns)), false);
    update_of(node).given = product.matrix(), update_of(node).parts = 1;
    node.reads = {Access::anywhere(product)};
  } else {
    const GradientPlan plan = gradient_plan(graph_, batch, node.rows);
    GradientJob job{};
    job.deltas = deltas.matrix(deltas_group), job.inputs = inputs.matrix(inputs_group);
    job.depth = small(batch), job.part_depth = small(plan.part_depth),
    job.tf32_terms = tf32_terms(graph_);
    Node product = node;
    product.kind = plan.engine == Engine::staged ? JobKind::staged_gradient : JobKind::gradient;
    product.work = job, product.parts = ceil_div(batch, plan.part_depth);
    product.reads = {Access::anywhere(deltas), Access::anywhere(inputs)};
    if (product.parts == 1) {
      node = product;
    } else {
      const Array parts = graph_.buffer(product.parts, out.numel());
      UpdateJob &first = update_of(product), &second = update_of(node);
      first.out = matrix_of(out), first.out.data = parts.data, second.given = first.out;
      first.part_pitch = second.part_pitch = small(parts.pitch), second.parts = product.parts;
      product.writes = node.reads = {Access::anywhere(parts)};
      graph_.add(product);
    }
  }
  update_of(node).out = matrix_of(out), update_of(node).scale = scale.data;
  set_kept(node, kept);
  if (scale) node.reads.push_back(Access::anywhere(scale));
  node.writes = {Access::of(out)};
  graph_.add(node);
}

void Parameters::add_column_sums(const Array& inputs, Index inputs_group, const Array& scale,
                                 const Tensor& out) {
  if (!ones_) ones_ = graph_.constants({1, 1, 1, 1});
  add_gradient({ones_, inputs, 0, inputs_group, scale, {}, out});
}

std::optional<Node> Parameters::take_gradient(const Tensor& gradient) {
  const Access access = Access::of(gradient);
  std::vector<Node>& nodes = graph_.nodes;
  const auto uses = [&](const Node& node) {
    return touches(node.reads, access) || touches(node.writes, access);
  };
  const auto found = std::find_if(nodes.begin(), nodes.end(), uses);
  if (found == nodes.end() || !(found->as<GradientJob>() || found->as<UpdateJob>()) ||
      update_of(*found).out.data != gradient.data ||
      found->groups * found->rows * found->columns != gradient.numel()) {
    return std::nullopt;
  }
  bool can_wait = !touches(graph_.results(), access);
  for (auto later = found + 1; later != nodes.end(); ++later) {
    for_each_hazard(*found, *later, [&](const Access&, const Access&) { can_wait = false; });
  }
  if (!can_wait) return std::nullopt;
  Node node = *found;
  nodes.erase(found);
  update_of(node).out = {}, node.writes.clear();
  return node;
}

void Parameters::add_updates(const Adam& adam) {
  for (const Packed& packed : packed_) {
    const Node node = packing_node(packed);
    if (packed.persistent && !node.writes.empty()) graph_.preamble.push_back(node);
  }
  const Array schedule = graph_.flat(adam.schedule);
  for (std::size_t i = 0; i < adam.parameters.size(); ++i) {
    const Tensor &parameter = adam.parameters[i], &gradient = adam.grads[i];
    const Packed* packed = nullptr;
    for (const Packed& other : packed_) {
      if (other.persistent && other.source.data == parameter.data) packed = &other;
    }
    std::optional<Node> node = take_gradient(gradient);
    if (!node) {
      const Tensor given =
          packed ? shaped(gradient, packed->groups(), packed->outputs(), packed->inputs())
                 : shaped(gradient, 1, 1, gradient.numel());
      node = update_node(given);
      update_of(*node).given = matrix_of(given), update_of(*node).parts = 1;
      node->reads = {packed ? Access::of(gradient) : Access::elements_of(graph_.flat(gradient))};
    }
    const Tensor shape = shaped(parameter, node->groups, node->rows, node->columns);
    if (packed && !is_same_view(packed->source, shape))
      throw Unsupported("a parameter is used in two shapes");
    const Access whole = node->groups * node->rows == 1
                             ? Access::elements_of(graph_.flat(parameter))
                             : Access::of(shape);
    node->reads.push_back(whole), node->writes.push_back(whole);
    UpdateJob& job = update_of(*node);
    job.parameter = matrix_of(shape);
    if (packed) {
      std::tie(job.out, job.transposed) = copies_for(*node, *packed);
      set_kept(*node, packed->kept);
    }
    job.first = adam.first_moments[i].data, job.second = adam.second_moments[i].data;
    job.schedule = reinterpret_cast<const double*>(schedule.data) + 2 * adam.schedule_rows[i];
    job.schedule_pitch = small(schedule.table_pitch / Index(sizeof(double)));
    job.rate = adam.rates[i];
    node->reads.push_back(Access::anywhere(schedule));
    graph_.add(*node);
  }
}

}  // namespace lv::step
