#include "cuda/step/network.h"

#include "saved.h"

namespace lv::step {

NetworkPass::NetworkPass(Graph& graph, Parameters& parameters, const Network& network,
                         const Array& input, const Options& options)
    : graph_(graph),
      parameters_(parameters),
      leaky_slope_(network.slope),
      is_split_(splits_groups(network)) {
  const Index groups = network.groups(), rows = input.rows;
  const SavedLayers<Index> saved(rows, groups, network.widths(), network.activations);
  const auto saved_at = [&](Index offset) {
    return options.saved.as<char>() + offset * item_size(graph.dtype);
  };
  Array below = input;
  for (int l = 0; l < network.depth(); ++l) {
    const Index columns = columns_for(groups, network.outputs(l));
    const auto activations_at = [&](Index offset) {
      return options.saved ? Array{saved_at(offset), graph.dtype, rows, columns, padded(columns), 1}
                           : graph.buffer(rows, columns);
    };
    const bool apart = groups > 1 && (l > 0 || options.has_input_for_each_group);
    Packed& weights = parameters.pack(with_three_axes(network.weights[l], false),
                                      apart ? Packed::Kind::own_inputs : Packed::Kind::shared_input,
                                      l == 0 ? options.kept : Array{});
    // Made now, the transposed copy spares the backward call a launch.
    if (options.saved &&
        engine(weights, false, rows, columns, below.columns) == Engine::multiply_add)
      parameters.transposed(weights, saved_at(saved.layers[l].transposed));
    Direction forward{true, below, {}, {}, {}, network.activations[l]};
    forward.output = l + 1 < network.depth() ? activations_at(saved.layers[l].output)
                     : options.out           ? options.out
                                             : graph.buffer(rows, columns);
    if (network.biases[l]) {
      const Packed& biases =
          parameters.pack(with_three_axes(network.biases[l], true), Packed::Kind::biases);
      forward.extra = biases.padded.with_shape(rows, columns, 0, 1);
    }
    if (forward.activation != Activation::identity)
      forward.slopes = activations_at(saved.layers[l].slopes);
    add_layer(weights, forward);
    layers_.push_back({&weights, below, forward.output, forward.slopes});
    below = forward.output;
  }
}

void NetworkPass::backward(const Array& grad_output, const Array& grad_input,
                           const Tensors& grad_weights, const Tensors& grad_biases,
                           const Array& scale) {
  const Index rows = grad_output.rows;
  Array deltas = grad_output;
  if (const Array& slopes = layers_.back().slopes) {
    deltas = graph_.buffer(rows, slopes.columns);
    graph_.map(rows, slopes.columns, {{deltas, graph_.load(grad_output) * graph_.load(slopes)}});
  } else {
    deltas = graph_.aligned(grad_output);
  }
  for (int l = int(layers_.size()) - 1; l >= 0; --l) {
    const Layer& layer = layers_[l];
    Packed& weights = *layer.weights;
    const Index group = padded(weights.outputs());
    if (grad_weights[l]) {
      parameters_.add_gradient(
          {deltas, layer.input, group,
           weights.kind == Packed::Kind::own_inputs ? padded(weights.inputs()) : 0, scale,
           weights.kept, with_three_axes(grad_weights[l], false)});
    }
    if (grad_biases[l])
      parameters_.add_column_sums(deltas, group, scale, with_three_axes(grad_biases[l], true));
    const Array below = l > 0 ? graph_.buffer(rows, layer.input.columns) : grad_input;
    if (!below) return;
    add_layer(
        weights,
        {false, deltas, below, l > 0 ? layers_[l - 1].slopes : Array{}, {}, Activation::identity});
    deltas = below;
  }
}

// `depth` and `columns` count those of all the groups.
Engine NetworkPass::engine(const Packed& weights, bool forward, Index rows, Index depth,
                           Index columns) const {
  const bool apart = weights.kind == Packed::Kind::own_inputs;
  if (!apart && !(is_split_ && forward)) return engine_for(graph_, rows, depth, columns);
  return engine_for_groups(graph_, rows, weights.groups(), weights.inputs() * weights.outputs(),
                           is_split_);
}

void NetworkPass::add_layer(Packed& weights, const Direction& direction) {
  const auto& [forward, input, output, extra, slopes, activation] = direction;
  const bool apart = weights.kind == Packed::Kind::own_inputs,
             split = is_split_ && (forward || apart);
  const Index group_in = forward ? weights.inputs() : weights.outputs();
  const Index group_out = padded(forward ? weights.outputs() : weights.inputs());
  const Index depth = apart ? group_in : input.columns;
  const Engine engine = this->engine(weights, forward, output.rows, input.columns, output.columns);
  if (engine == Engine::cublas) return add_cublas_layer(weights, direction);

  const Array factor =
      !forward && engine == Engine::multiply_add ? parameters_.transposed(weights) : weights.padded;
  LayerJob job{};
  job.input = input.matrix(padded(group_in)), job.output = output.matrix();
  // On tensor cores a group's backward weights start at its own rows, and at the first column.
  job.weights = factor.matrix(padded(group_in) * factor.pitch - group_out);
  job.extra = extra.matrix(), job.slopes = slopes.matrix();
  job.depth = small(depth), job.tf32_terms = tf32_terms(graph_);
  job.is_aligned = graph_.is_aligned(output) && (!extra || graph_.is_aligned(extra));
  if (apart) job.group_columns = divisor_for(group_out, output.columns);
  job.forward = forward, job.activation = activation, job.leaky_slope = leaky_slope_;

  const JobKind kind = engine == Engine::staged   ? JobKind::staged_layer
                       : engine == Engine::direct ? JobKind::direct_layer
                                                  : JobKind::layer;
  // The input's padding meets weights of zero, so it must be finite.
  const Array quads = input.column_range(0, padded(input.columns));
  graph_.clear(quads.column_range(input.columns, quads.columns - input.columns));
  Node node{kind, job, output.rows, output.columns, {}, {Access::elements_of(output)}};
  node.reads = {
      apart ? Access::groups_of(input, group_out, padded(group_in)) : Access::rows_of(quads),
      Access::anywhere(factor)};
  if (extra) node.reads.push_back(Access::elements_of(extra));
  if (slopes) node.writes.push_back(Access::elements_of(slopes));
  if (split) node.tiling.columns = group_out;
  graph_.add(node);
}

void NetworkPass::add_cublas_layer(const Packed& weights, const Direction& direction) {
  const auto& [forward, input, output, extra, slopes, activation] = direction;
  // With its padding, each size is a multiple of four, as cuBLAS's fastest kernels need.
  const Array left = input.column_range(0, padded(input.columns));
  const Array right =
      forward ? weights.padded : weights.padded.column_range(0, padded(output.columns));
  const Array product = graph_.product(left, false, right, forward);
  Value value = graph_.load(product.column_range(0, output.columns));
  if (extra) value = forward ? value + graph_.load(extra) : value * graph_.load(extra);
  if (!slopes) return graph_.map(output.rows, output.columns, {{output, value}});
  value = apply(Operation::activate, int(activation), value, leaky_slope_);
  graph_.map(output.rows, output.columns, {{output, value[0]}, {slopes, value[1]}});
}

}  // namespace lv::step
