// The Guided VAE's kernels: its two losses, and the running means of its guided coordinates.
#include <cmath>

#include "cuda/step/lowering.h"

namespace lv::step {
namespace {

// An attribute with k classes owns the next k - 1 guided coordinates.
struct Coordinates {
  std::vector<int> first{0};         // of each attribute, and then the end
  std::vector<int> attribute;        // of each coordinate
  std::vector<double> count, place;  // its attribute's classes, and its place among that one's

  explicit Coordinates(const std::vector<Index>& counts) {
    for (const Index classes : counts) {
      for (Index j = 0; j < classes - 1; ++j) {
        attribute.push_back(first.size() - 1), count.push_back(classes), place.push_back(j);
      }
      first.push_back(attribute.size());
    }
  }
  Index size() const { return attribute.size(); }
};

// Which inputs each adversary reads: all but its own coordinates and its own label codes.
Array inputs_kept(const Graph& graph, const Coordinates& guided, Index latent) {
  const Index groups = guided.first.size() - 1, inputs = latent + guided.size();
  std::vector<double> kept(groups * inputs, 1);
  for (Index c = 0; c < guided.size(); ++c) {
    kept[guided.attribute[c] * inputs + c] = kept[guided.attribute[c] * inputs + latent + c] = 0;
  }
  return graph.constants(kept).with_shape(groups, inputs, inputs, 1);
}

// The elements of `saved` from an offset, as a contiguous tensor of another's shape.
Tensor part_of(const Tensor& saved, Index offset, Tensor shape) {
  shape.data = saved.as<char>() + offset * item_size(saved.dtype), shape.dtype = saved.dtype;
  for (Index d = shape.ndim - 1, stride = 1; d >= 0; stride *= shape.size[d--])
    shape.stride[d] = stride;
  return shape;
}

}  // namespace

void Lowering::lower(const GuidanceLossForward& p) {
  const Coordinates guided(p.counts);
  const Array z = graph_.array(p.z), labels = graph_.readable(graph_.array(p.y));
  const Index rows = z.rows, latent = z.columns, attributes = p.counts.size();

  const Array input = graph_.buffer(rows, latent + guided.size());
  graph_.copy(z, input.column_range(0, latent));
  const Value index =
      apply(Operation::class_of, 0, graph_.load(graph_.columns_of(labels, guided.attribute)),
            graph_.by_column(guided.count));
  graph_.map(rows, guided.size(),
             {{input.column_range(latent, guided.size()),
               apply(Operation::label_code, 0, index, graph_.by_column(guided.place))}});
  NetworkPass::Options options;
  options.kept = inputs_kept(graph_, guided, latent);
  const NetworkPass adversary(graph_, parameters_, p.adversary, input, options);

  const Array guesses = adversary.output(),
              d_guesses = graph_.buffer(rows, padded(guesses.columns));
  // A single call leaves the gradients in `saved`. A step waits for the backward kernel's factors.
  const bool fills_saved = p.saved && !graph_.scope.is_step;
  GuidancePass pass{adversary, d_guesses.column_range(0, guesses.columns),
                    fills_saved ? graph_.array(part_of(p.saved, GuidanceLayout(p).excited, p.z))
                                : graph_.buffer(rows, latent),
                    graph_.buffer(rows, guided.size()), graph_.buffer(rows, guided.size())};
  graph_.clear(d_guesses),
      graph_.clear(pass.d_z.column_range(guided.size(), latent - guided.size()));
  const Array slope = graph_.readable(graph_.flat(p.slope)),
              bias = graph_.readable(graph_.flat(p.bias));
  const Array terms = graph_.buffer(rows, 4 * attributes);
  const Index logits = d_guesses.columns / attributes;
  Array weight = graph_.array(p.weight, Graph::by_rows(p.y)).collapsed();
  if (p.weight) weight = graph_.readable(weight).collapsed();
  GuidanceLossJob job{};
  job.z = input.matrix(), job.slope = slope.matrix(), job.bias = bias.matrix();
  job.labels = labels.matrix(1), job.weight = weight.matrix(weight.step);
  job.guesses = guesses.matrix(logits), job.d_guesses = d_guesses.matrix(logits);
  job.d_z = pass.d_z.matrix(), job.d_slope = pass.d_slope.matrix(),
  job.d_bias = pass.d_bias.matrix();
  job.rows = small(rows), job.terms = terms.matrix(attributes),
  job.first = graph_.memory.upload(guided.first);
  Node node{JobKind::guidance_loss,
            job,
            rows,
            attributes,
            {Access::rows_of(input), Access::anywhere(slope), Access::anywhere(bias),
             Access::elements_of(labels), Access::groups_of(guesses, 1, logits)},
            {Access::groups_of(d_guesses, 1, logits),
             Access::rows_of(pass.d_z.column_range(0, guided.size())),
             Access::rows_of(pass.d_slope), Access::rows_of(pass.d_bias), Access::rows_of(terms)}};
  if (weight) node.reads.push_back(Access::elements_of(weight));
  if (adversary.is_split()) node.tiling.columns = 1;
  graph_.add(node);
  if (fills_saved) {
    const GuidanceLayout layout(p);
    Tensors grads = {part_of(p.saved, layout.inhibited, p.z),
                     part_of(p.saved, layout.slope, p.slope),
                     part_of(p.saved, layout.bias, p.bias)};
    for (int l = 0; l < p.adversary.depth(); ++l)
      grads.push_back(part_of(p.saved, layout.weights[l], p.adversary.weights[l]));
    for (int l = 0; l < p.adversary.depth(); ++l)
      grads.push_back(part_of(p.saved, layout.biases[l], p.adversary.biases[l]));
    add_gradients(pass, graph_.array(grads[0]), grads, {}, {});
  } else if (p.saved) {
    guidance_.emplace(p.saved.data, pass);
  }

  // An attribute that has both 0 and -1 among its labels makes the losses NaN.
  const Array totals = graph_.buffer(1, terms.columns);
  graph_.sum(terms.with_shape(1, terms.columns, 0, 1), rows, terms.pitch, totals);
  const auto total = [&](Index term) {
    return graph_.load(totals.column_range(term * attributes, attributes));
  };
  const Domain each{{nullptr, graph_.dtype, 1, {attributes}}, 1, attributes};
  graph_.map_and_reduce(each, {}, where(total(2) * total(3), NAN, total(0)), p.excitation);
  graph_.map_and_reduce(each, {}, where(total(2) * total(3), NAN, total(1)), p.inhibition);
  const Value excitation = graph_.load(graph_.flat(p.excitation)),
              inhibition = graph_.load(graph_.flat(p.inhibition));
  graph_.map(1, 1,
             {{graph_.flat(p.loss), plus_product(inhibition, excitation, p.excitation_weight)}});
}

// `grads` is as in GuidanceLossBackward, but z's is not written. The scales are optional.
void Lowering::add_gradients(GuidancePass& pass, const Array& d_inhibition, const Tensors& grads,
                             const Array& excited_scale, const Array& inhibited_scale) {
  parameters_.add_column_sums(pass.d_slope, 0, excited_scale, with_three_axes(grads[1], true));
  parameters_.add_column_sums(pass.d_bias, 0, excited_scale, with_three_axes(grads[2], true));
  const auto weights = grads.begin() + 3, biases = weights + (grads.size() - 3) / 2;
  pass.adversary.backward(pass.d_guesses, d_inhibition, {weights, biases}, {biases, grads.end()},
                          inhibited_scale);
}

// GuidanceFactors in math/guidance_loss.h has the same factors for a kernel of its own.
void Lowering::lower(const GuidanceLossBackward& p) {
  GuidancePass& pass = forward_pass(guidance_, p.saved.data);
  const auto upstream = [&](const Tensor& grad) {
    return grad ? graph_.load(graph_.flat(grad)) : Value(0);
  };
  const auto plus = [](Value a, Value b) { return b.is(0) ? a : a + b; };
  const Value excited =
      plus(upstream(p.grad_loss) * p.excitation_weight, upstream(p.grad_excitation));
  const Value inhibited = plus(upstream(p.grad_loss), upstream(p.grad_inhibition));
  const Array excited_scale = graph_.buffer(1, 1), inhibited_scale = graph_.buffer(1, 1);
  graph_.map(1, 1, {{excited_scale, excited}, {inhibited_scale, inhibited}});
  const Array grad_z = graph_.array(p.grads[0]),
              d_inhibition = graph_.buffer(grad_z.rows, grad_z.columns);
  add_gradients(pass, d_inhibition, p.grads, excited_scale, inhibited_scale);
  const Value reversed = inhibited * -p.reversal * graph_.load(d_inhibition);
  graph_.map(grad_z.rows, grad_z.columns,
             {{grad_z, plus_product(reversed, excited, graph_.load(pass.d_z))}});
}

void Lowering::lower(const ClassSums& p) {
  // A column for each class of each guided coordinate.
  const Coordinates guided(p.counts);
  std::vector<int> coordinates, attributes;
  std::vector<double> counts, classes;
  for (Index k = 0; k < p.sums.size[1]; ++k) {
    for (int c = 0; c < guided.size(); ++c) {
      coordinates.push_back(c), attributes.push_back(guided.attribute[c]);
      counts.push_back(guided.count[c]), classes.push_back(k);
    }
  }
  const Index rows = p.mu.size[0], columns = coordinates.size();
  const Value mu = graph_.load(graph_.columns_of(graph_.array(p.mu), coordinates));
  const Value label = graph_.load(graph_.columns_of(graph_.array(p.y), attributes));
  const Value index = apply(Operation::class_of, 0, label, graph_.by_column(counts));
  const Value counted =
      equal(plus_product(index, mu, 0), graph_.by_column(classes));  // false unless mu is finite
  const Array terms = graph_.buffer(rows, 2 * columns), sums = graph_.buffer(1, 2 * columns);
  graph_.map(rows, columns,
             {{terms.column_range(0, columns), where(counted, mu, 0)},
              {terms.column_range(columns, columns), counted}});
  graph_.sum(terms.with_shape(1, terms.columns, 0, 1), rows, terms.pitch, sums);
  const Value before = graph_.load(graph_.flat(p.sums));
  graph_.map(1, sums.columns,
             {{graph_.flat(p.out), plus_product(graph_.load(sums), before, p.decay)}});
}

}  // namespace lv::step
