#include "cuda/step/graph.h"

namespace lv::step {
namespace {

// A map of up to this many elements computes a broadcast value again, in place of reading it.
constexpr Index kMostRecomputed = 1 << 17;
// A total of more terms than this takes two jobs: the rows' sums, and theirs.
constexpr Index kMostTerms = 1 << 13;

Tensor tensor_of(const Array& array, bool transposed = false) {
  Tensor tensor{array.data, array.dtype, 2, {array.rows, array.columns}, {array.pitch, array.step}};
  if (transposed)
    std::swap(tensor.size[0], tensor.size[1]), std::swap(tensor.stride[0], tensor.stride[1]);
  return tensor;
}

// Whether jobs other than maps, which index with 32 bits, can reach all of the array.
bool is_small(const Array& array) {
  return array.rows * array.pitch + array.columns * array.step <= std::numeric_limits<int>::max();
}

}  // namespace

Graph::Graph(Scope given, const Device& device, Memory& memory)
    : scope(std::move(given)), device(device), memory(memory), dtype(scope.dtype) {
  for (const Tensor& tensor : scope.parameters) shared_.push_back(Access::of(tensor));
  for (const Tensor& tensor : scope.state) shared_.push_back(Access::of(tensor));
}

Array Graph::buffer(Index rows, Index columns, bool dense) const {
  const Index pitch = dense ? columns : padded(columns);
  void* const data = memory.allocate(small(rows * pitch) * Index(item_size(dtype)));
  return {static_cast<char*>(data), dtype, rows, columns, pitch, 1};
}

void Graph::clear(const Array& part) {
  if (!scope.is_step && part.columns > 0) add(map_node(part.rows, part.columns, {{part, 0}}));
}

Array Graph::constants(const std::vector<double>& row) const {
  void* const data = dtype == DType::f64
                         ? static_cast<void*>(memory.upload(row))
                         : memory.upload(std::vector<float>(row.begin(), row.end()));
  return {static_cast<char*>(data), dtype, 1, Index(row.size()), 0, 1};
}

Value Graph::by_column(const std::vector<double>& values) const {
  const bool same = std::equal(values.begin() + 1, values.end(), values.begin());
  return same ? Value(values[0]) : element_of(constants(values));
}

Array Graph::columns_of(const Array& array, const std::vector<int>& columns) const {
  std::vector<int> offsets;
  bool in_order = true;
  for (const int column : columns) {
    in_order = in_order && column == int(offsets.size());
    offsets.push_back(small(column * array.step));
  }
  Array picked = array.column_range(0, columns.size());
  if (in_order || array.step == 0) return picked;
  picked.step = 0, picked.column_offsets = memory.upload(offsets);
  picked.last_offset = *std::max_element(offsets.begin(), offsets.end());
  return picked;
}

Domain Graph::by_rows(const Tensor& shape) {
  const Index rows = shape.ndim > 0 ? shape.size[0] : 1;
  return {shape, rows, shape.numel() / rows};
}

Domain Graph::domain(const Tensor& shape, const Tensors& operands) const {
  bool per_row = shape.ndim > 0 && shape.size[0] == scope.batch, flat = View(shape).ndim == 1;
  for (const Tensor& operand : operands) {
    if (!operand) continue;
    const bool varies = operand.ndim == shape.ndim && operand.numel() == shape.numel();
    per_row = per_row && !(varies && touches(shared_, Access::of(operand)));
    flat = flat && View(operand, shape).ndim == 1;
  }
  return per_row || !flat ? by_rows(shape) : Domain{shape, 1, shape.numel()};
}

Array Graph::array(const Tensor& tensor, const Domain& domain, Align align) const {
  if (!tensor) return {};
  Tensor row = domain.shape, column = domain.shape;
  for (int d = 0; d < row.ndim; ++d) (d == 0 && domain.rows > 1 ? row : column).size[d] = 1;
  const View along(tensor, row, align), down(tensor, column, align);
  Array array{tensor.as<char>(),
              tensor.dtype,
              domain.rows,
              domain.columns,
              domain.rows > 1 ? down.stride[0] : 0,
              along.stride[0]};
  if (along.ndim > 1) {
    std::vector<int> offsets(domain.columns);
    for (Index c = 0; c < domain.columns; ++c) offsets[c] = small(along.offset(c));
    array.step = 1, array = columns_of(array, offsets);
  }
  for (const auto& [table, slot] : scope.inputs) {
    if (!overlap(Access::of(slot), Access::of(tensor))) continue;
    array.data = table.as<char>() + (array.data - slot.as<char>());
    array.table_pitch = table.size[0] > 1 ? slot.numel() * item_size(slot.dtype) : 0;
  }
  return array;
}

bool Graph::is_aligned(const Array& array) const {
  return array.dtype == dtype && array.is_strided() && array.has_aligned_rows() &&
         array.columns % 4 == 0 && is_small(array);
}

Array Graph::aligned(const Array& array) {
  if (is_aligned(array))
    return array.rows > 1 ? array : array.with_shape(1, array.columns, array.columns, 1);
  const Array result = buffer(array.rows, array.columns);
  copy(array, result);
  return result;
}

Array Graph::readable(const Array& array) {
  const bool plain = array.dtype == dtype && array.is_strided() && is_small(array);
  return plain && (array.step == 1 || array.columns == 1) ? array : aligned(array);
}

Value Graph::load(const Array& array) const {
  const Array elements = array.collapsed();
  for (const Definition& definition : definitions_) {
    if (!(definition.store.target == elements)) continue;
    const Value& value = definition.store.value;
    const bool is_copy = !value.expression || value.expression->source;
    if (is_copy || array.rows * array.columns <= kMostRecomputed) return value;
  }
  return element_of(array);
}

void Graph::add(Node node) {
  const auto is_stale = [&](const Definition& definition) {
    return std::any_of(node.writes.begin(), node.writes.end(),
                       [&](const Access& write) { return touches(definition.uses, write); });
  };
  definitions_.erase(std::remove_if(definitions_.begin(), definitions_.end(), is_stale),
                     definitions_.end());
  for (const Access& write : node.writes) {
    if (node.rows != scope.batch) shared_.push_back(write);
    for (const Link& link : scope.inputs) {
      if (overlap(write, Access::of(link.table))) throw Unsupported("the step writes to an input");
    }
  }
  nodes.push_back(std::move(node));
}

Array Graph::product(const Array& left, bool transposes_left, const Array& right,
                     bool transposes_right) {
  Product work{tensor_of(left, transposes_left), tensor_of(right, transposes_right), {}};
  const Array out = buffer(work.left.size[0], work.right.size[1]);
  work.out = tensor_of(out);
  add({JobKind::layer,
       work,
       out.rows,
       out.columns,
       {Access::anywhere(left), Access::anywhere(right)},
       {Access::anywhere(out)}});
  return out;
}

void Graph::map(Index rows, Index columns, std::vector<Store> stores) {
  stores.erase(
      std::remove_if(stores.begin(), stores.end(), [](const Store& s) { return !s.target; }),
      stores.end());
  for (const Store& store : stores) {
    const DType type = store.target.dtype;
    // Maps hand values on to each other without rounding them, so a half must be a call's result.
    const bool is_half = type == DType::bf16 || type == DType::f16;
    if (is_half ? scope.is_step
                : type != DType::f32 && type != DType::f64 && type != DType::boolean) {
      throw Unsupported("the step computes a tensor that is not float32, float64 or bool");
    }
  }
  add(map_node(small(rows), small(columns), stores));
  if (rows > 1 && columns > 1) return;
  // Such a value's operands all repeat along the axis that its readers broadcast it on.
  for (const Store& store : stores) {
    Node alone = map_node(rows, columns, {store});
    bool repeatable = !store.summed;
    std::set<const Expression*> seen;
    for_each_expression(store.value, seen, [&](const Expression& expression) {
      const Operation operation = expression.operation;
      repeatable = repeatable && operation != Operation::noise && operation != Operation::one_hot;
    });
    for (const Access& write : nodes.back().writes)
      repeatable = repeatable && !touches(alone.reads, write);
    alone.reads.push_back(alone.writes[0]);
    if (repeatable) definitions_.push_back({alone.as<Map>()->stores[0], alone.reads});
  }
}

void Graph::copy(const Array& from, const Array& to) {
  map(to.rows, to.columns, {{to, load(from)}});
  // If later maps read the copy, the original often need not be stored.
  const Array original = from.collapsed();
  if (from.dtype == to.dtype && to.is_strided() && original.rows == to.rows &&
      original.columns == to.columns && to.rows > 1 && to.columns > 1) {
    definitions_.push_back(
        {{original, element_of(to)}, {Access::anywhere(from), Access::anywhere(to)}});
  }
}

void Graph::sum(const Array& in, Index count, Index stride, const Array& out) {
  if (out.dtype != dtype || !out.is_strided())
    throw Unsupported("a sum has another dtype than the model");
  small((in.rows - 1) * in.pitch + (in.columns - 1) * in.step + count * stride);
  SumJob job{};
  job.in = in.matrix(in.step), job.out = out.matrix(out.step);
  job.count = small(count), job.stride = small(stride);
  // A row of the job either reads one row of a matrix, or adds up a whole matrix's columns.
  Access read = Access::rows_of(in);
  read.width += (count - 1) * stride * in.item();
  if (in.rows == 1 && in.columns > 1) {
    read = Access::elements_of(in.with_shape(count, in.columns, stride, in.step));
    read.by_row = false;
  }
  add({JobKind::sum, job, out.rows, out.columns, {read}, {Access::elements_of(out)}});
}

void Graph::map_and_reduce(const Domain& domain, std::vector<Store> stores, Value value,
                           const Tensor& out) {
  const Index rows = domain.rows, parts = ceil_div(domain.columns, kSummedColumns);
  const bool keeps_all = out.numel() == domain.shape.numel();
  if (!keeps_all && out.numel() != 1 && out.numel() != rows) {
    throw Unsupported("a loss is summed over some axes of a row");
  }
  const Array result =
      keeps_all ? array(out, domain, Align::leading) : flat(out).with_shape(out.numel(), 1, 1, 1);
  const bool direct = keeps_all || (parts == 1 && out.numel() == rows);
  const Array partial = direct ? result : buffer(rows, parts, true);
  stores.push_back({partial, value, !keeps_all});
  map(rows, domain.columns, stores);
  if (direct) return;
  if (out.numel() == rows) return sum(partial.column_range(0, 1), parts, 1, result);
  Array terms = partial;
  if (rows * parts > kMostTerms && parts > 1) {
    terms = buffer(rows, 1, true);
    sum(partial.column_range(0, 1), parts, 1, terms);
  }
  sum(terms.with_shape(1, 1, 0, 0), terms.rows * terms.columns, 1, result);
}

bool Graph::is_written(const Access& access) const {
  return std::any_of(nodes.begin(), nodes.end(),
                     [&](const Node& node) { return touches(node.writes, access); });
}

std::vector<Access> Graph::results() const {
  std::vector<Access> accesses;
  for (const Tensors* tensors : {&scope.outputs, &scope.state, &scope.parameters}) {
    for (const Tensor& tensor : *tensors) accesses.push_back(Access::of(tensor));
  }
  return accesses;
}

void Graph::remove_unused_work() {
  std::vector<Access> needed = results();
  std::vector<Node> kept;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    std::vector<Store> stores;
    bool is_used = false;
    for (std::size_t i = 0; i < node->writes.size(); ++i) {
      if (!touches(needed, node->writes[i])) continue;
      is_used = true;
      if (const Map* map = node->as<Map>()) stores.push_back(map->stores[i]);
    }
    if (!is_used) continue;
    const bool is_whole = stores.empty() || stores.size() == node->writes.size();
    kept.push_back(is_whole ? *node : map_node(node->rows, node->columns, stores));
    needed.insert(needed.end(), kept.back().reads.begin(), kept.back().reads.end());
  }
  nodes.assign(kept.rbegin(), kept.rend());
}

}  // namespace lv::step
