// One check for each kernel of kernels.h, in the same order.
#include "bindings/checks.h"

#include <numeric>
#include <stdexcept>

#include "../saved.h"
#include "bindings/expect.h"

namespace lv {
namespace {

using namespace expect;

// `drawn` is the shape of z.
void check(const Posterior& p, const Shape& drawn) {
  required(p.logvar).shape(p.mu);
  optional(p.prior_mu).broadcasts_to(p.mu);
  optional(p.prior_logvar).broadcasts_to(p.mu);
  require(p.seed, bool(p.eps) != bool(p.seed), "must be given if eps is not, and only then");
  optional(p.eps).shape(drawn);
  optional(p.seed).dtype(DType::i64).elements(1);
}

void check(const ReparameterizeKlForward& p) {
  const Tensor& mu = p.in.mu;
  required(mu);
  required(p.z).shape(p.z.ndim > mu.ndim ? Shape(mu).repeated(p.z.size[0]) : Shape(mu)).result();
  check(p.in, p.z);
  required(p.kl).reduces(mu).array_for(mu);
  optional(p.saved).elements(reparameterize_kl_saved(p.z.numel())).array_for(mu);
}

void check(const ReparameterizeKlBackward& p) {
  const Tensor& mu = p.in.mu;
  required(mu);
  require(p.samples, p.samples > 0, "must be at least 1");
  // A single sample may or may not have an axis.
  const bool has_axis = p.samples > 1 || p.grad_z.ndim > mu.ndim || p.in.eps.ndim > mu.ndim;
  const Shape drawn = has_axis ? Shape(mu).repeated(p.samples) : Shape(mu);
  check(p.in, drawn);
  optional(p.grad_z).shape(drawn);
  optional(p.grad_kl).reduces(mu);
  optional(p.saved).elements(reparameterize_kl_saved(p.samples * mu.numel())).array_for(mu);
  for (const Tensor* grad : {&p.grad_mu, &p.grad_logvar, &p.grad_prior_mu, &p.grad_prior_logvar}) {
    optional(*grad).shape(mu).result();
  }
  optional(p.grad_eps).shape(drawn).result();
}

void check(const Observation& p) {
  required(p.output);
  required(p.target).broadcasts_to(p.output);
  optional(p.spread).broadcasts_to(p.output);
  optional(p.mask).broadcasts_to(p.output);
}

void check(const ReconstructionLossForward& p) {
  check(p.in);
  required(p.nll).reduces(p.in.output).array_for(p.in.output);
}

void check(const ReconstructionLossBackward& p) {
  const Tensor& output = p.in.output;
  check(p.in);
  required(p.grad_nll).reduces(output);
  optional(p.grad_output).shape(output).result();
  optional(p.grad_target).shape(output).result();
  if (output.numel() == 0)
    return;  // The kernel does nothing, and `parts` may be 0 for that reason.
  if (p.parts == 0) return void(optional(p.grad_spread).shape(output).result());
  const int row_axes = std::clamp(p.grad_spread.ndim - 1, 0, output.ndim);
  const Index *const end = output.size + output.ndim, *const row = end - row_axes;
  Index rows = 1;
  for (const Index* size = output.size; size < row; ++size) rows *= *size;
  require(p.parts, p.parts > 0 && p.parts <= rows, "must be from 0 to the number of rows");
  required(p.grad_spread).shape(Shape(row, end).repeated(p.parts)).result();
}

// The sum of the counts, each of which must lie in [low, high].
Index checked_sum(const std::vector<Index>& counts, Index low, Index high) {
  Index sum = 0;
  for (const Index count : counts) {
    if (count < low || count > high) {
      throw Fault{&counts, "must each be from " + std::to_string(low) + " to " +
                               std::to_string(high) + ", not " + std::to_string(count)};
    }
    sum += count;
  }
  return sum;
}

void check(const Categories& p) {
  required(p.output);
  require(p.output, p.output.ndim > 0, "must have an axis of logits");
  const Index columns = p.classes.size();
  require(p.classes, columns > 0, "must have at least one column");
  require(p.ordinal, p.ordinal >= 0 && p.ordinal <= columns,
          "must be from 0 to the number of columns");
  // Labels are compared as floats, and places in a row have 32 bits.
  const Index width = checked_sum(p.classes, 1, 1 << 24) + 2 * p.ordinal;
  require(p.classes, width <= 1 << 30, "must not add up to more than 2^30");
  require(p.output, p.width() == width,
          "must have a logit for each class and two more for each ordinal column");
  required(p.target).broadcasts_to(p.cells());
  optional(p.mask).broadcasts_to(p.cells());
  const Index scores = std::accumulate(p.classes.begin(), p.classes.begin() + p.ordinal, Index(0));
  (p.ordinal ? required : optional)(p.scores).shape({scores});
}

void check(const CategoricalLossForward& p) {
  check(p.in);
  required(p.nll).reduces(p.in.cells()).array_for(p.in.output);
  optional(p.saved).shape(p.in.output).array_for(p.in.output);
}

void check(const CategoricalLossBackward& p) {
  check(p.in);
  optional(p.saved).shape(p.in.output).array_for(p.in.output);
  required(p.grad_nll).reduces(p.in.cells());
  optional(p.grad_output).shape(p.in.output).result();
}

// A shape for each network of the group, or the same for a single network.
Shape per_group(const Network& net, const Shape& shape) {
  return net.weights[0].ndim == 3 ? shape.repeated(net.groups()) : shape;
}

void check(const Network& net, Index inputs) {
  require(net.weights, net.depth() > 0, "must have at least one layer");
  require_length(net.biases, net.depth());
  require_length(net.activations, net.depth());
  const bool grouped = net.weights[0].ndim == 3;
  for (int l = 0; l < net.depth(); inputs = net.outputs(l++)) {
    required(net.weights[l]).axes(2 + grouped).shape(per_group(net, {net.outputs(l), inputs}));
    require(net.weights[l], net.weights[l].numel() > 0, "must not be empty");
    (grouped ? required : optional)(net.biases[l]).shape(per_group(net, {net.outputs(l)}));
  }
}

// `out` is the output or its gradient.
void check(const MlpInput& p, const Tensor& out, const Tensor& saved) {
  const Network& net = p.network;
  required(p.x).axes(2);
  const Index rows = p.x.size[0], width = p.x.size[1], columns = p.counts.size();
  check(net, width + checked_sum(p.counts, 1, INT32_MAX));
  if (columns > 0 || p.classes) {
    const bool one_column = columns == 1 && p.classes.ndim == 1;
    required(p.classes).shape(one_column ? Shape{rows} : Shape{rows, columns});
    require(p.classes, net.weights[0].ndim == 2 && !p.mask, "need one network and no mask");
  }
  optional(p.mask).shape({net.groups(), width}).dtype(DType::boolean);
  required(out).shape(per_group(net, {net.outputs(net.depth() - 1)}).repeated(rows));
  if (saved) required(saved).elements(mlp_saved_elements(net, rows)).array_for(p.x);
}

void check(const MlpForward& p) {
  check(p.in, p.out, p.saved);
  required(p.out).result();
}

void check(const MlpBackward& p) {
  const Network& net = p.in.network;
  check(p.in, p.grad_out, p.saved);
  optional(p.grad_x).shape(p.in.x).result();
  require_length(p.grad_weights, net.depth());
  require_length(p.grad_biases, net.depth());
  for (int l = 0; l < net.depth(); ++l) {
    optional(p.grad_weights[l]).shape(net.weights[l]).array_for(p.in.x);
    optional(p.grad_biases[l]).shape(per_group(net, {net.outputs(l)})).array_for(p.in.x);
  }
}

// Checks the attributes' class counts and labels, and returns the number of guided coordinates.
Index check_attributes(const Tensor& latent, const Tensor& y, const std::vector<Index>& counts) {
  required(latent).axes(2);
  require(counts, !counts.empty(), "must have at least one attribute");
  const Index attributes = counts.size();
  const Index guided = checked_sum(counts, 2, latent.size[1] + 1) - attributes;
  require(counts, guided <= latent.size[1], "take more coordinates than there are");
  required(y).shape({latent.size[0], attributes});
  return guided;
}

void check(const GuidanceLossForward& p) {
  const Network& net = p.adversary;
  const Index guided = check_attributes(p.z, p.y, p.counts);
  optional(p.weight).broadcasts_to(p.y);
  required(p.slope).shape({guided});
  required(p.bias).shape({guided});
  check(net, p.z.size[1] + guided);
  const Index logits = *std::max_element(p.counts.begin(), p.counts.end()) - 1;
  required(net.weights.back()).shape({p.y.size[1], logits, net.inputs(net.depth() - 1)});
  require(net.activations, net.activations.back() == Activation::identity,
          "must end with identity");
  for (const Tensor* loss : {&p.loss, &p.excitation, &p.inhibition}) {
    required(*loss).elements(1).array_for(p.z);
  }
  if (p.saved) required(p.saved).elements(GuidanceLayout(p).end).array_for(p.z);
}

void check(const GuidanceLossBackward& p) {
  require(p.grads, p.grads.size() >= 3, "must start with those of z, slope and bias");
  std::vector<Index> parameters(p.grads.size() - 1);
  for (const Tensor& grad : p.grads) required(grad).result();
  for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i] = p.grads[i + 1].numel();
  required(p.saved).elements(guidance_loss_saved(p.grads[0].numel(), parameters));
  required(p.saved).array_for(p.saved);
  for (const Tensor* grad : {&p.grad_loss, &p.grad_excitation, &p.grad_inhibition}) {
    optional(*grad).elements(1).array_for(p.saved);
  }
}

void check(const Adam& p) {
  for (const Tensors* list : {&p.grads, &p.first_moments, &p.second_moments}) {
    require_length(*list, p.parameters.size());
  }
  require_length(p.rates, p.parameters.size());
  for (std::size_t i = 0; i < p.parameters.size(); ++i) {
    const Tensor& parameter = p.parameters[i];
    required(parameter).result();
    required(p.grads[i]).shape(parameter).dtype(parameter.dtype).contiguous();
    required(p.first_moments[i]).shape(parameter).array_for(parameter);
    required(p.second_moments[i]).shape(parameter).array_for(parameter);
  }
  required(p.schedule).dtype(DType::f64).contiguous();
  require(p.schedule, p.schedule.numel() >= 2, "must have at least 2 elements");
  require_length(p.schedule_rows, p.parameters.size());
  for (const Index row : p.schedule_rows) {
    require(p.schedule_rows, 0 <= row && row < p.schedule.numel() / 2, "must be rows of schedule");
  }
}

void check(const ClassSums& p) {
  const Index guided = check_attributes(p.mu, p.y, p.counts);
  required(p.sums).shape({2, *std::max_element(p.counts.begin(), p.counts.end()), guided});
  required(p.out).shape(p.sums).dtype(DType::f64).contiguous();
}

void check_warp(const Tensor& image, const Tensor& pose) {
  required(image).axes(4);
  require(image, image.size[2] + kWarpBorder <= kMaxWarpPixels / (image.size[3] + kWarpBorder),
          "has too many pixels");
  required(pose).shape({image.size[0], 4});
}

void check(const WarpForward& p) {
  check_warp(p.image, p.pose);
  required(p.out).shape(p.image).result();
}

void check(const WarpBackward& p) {
  check_warp(p.image, p.pose);
  required(p.grad_out).shape(p.image);
  required(p.grad_image).shape(p.image).result();
  required(p.grad_pose).shape(p.pose).result();
}

void check(const Pointwise& p) {
  required(p.out);
  for (const Tensor* operand : {&p.a, &p.b, &p.c}) optional(*operand).broadcasts_to(p.out);
  require_length(p.constants, 3);
}

void check(const Sum& p) {
  required(p.x);
  required(p.out).array_for(p.out);
  const Index total = p.x.numel(), results = p.out.numel();
  require(p.inner, p.inner > 0 && results % p.inner == 0, "must divide out's number of elements");
  require(p.summed, results ? total % results == 0 && total / results == p.summed : total == 0,
          "must be x's number of elements over out's");
}

void check(const Standardize& p) {
  required(p.x).axes(2);
  for (const Tensor* each : {&p.shift, &p.scale, &p.reach}) required(*each).shape({p.x.size[1]});
  optional(p.mask).shape(p.x);
  required(p.out).shape(p.x).result();
  required(p.log_jacobian).shape({p.x.size[0]}).array_for(p.x);
}

void check(const SoftFloor& p) {
  required(p.x).axes(1);
  required(p.floor).shape(p.x);
  optional(p.grad_out).shape(p.x);
  required(p.out).shape(p.x).result();
}

void check(const ConfineForward& p) {
  required(p.z).axes(2);
  required(p.logvar).axes(2).shape({p.z.size[0], p.logvar.size[1]});
  require(p.logvar, p.logvar.size[1] > 0, "must have a column");
  optional(p.beta).axes(0);
  require(p.most, p.most >= 1, "must be at least 1");
  required(p.near).shape(p.z).result();
  required(p.penalty).axes(0).array_for(p.z);
  required(p.weight).shape({p.z.size[0], 1}).array_for(p.z);
}

void check(const ConfineBackward& p) {
  required(p.z).axes(2);
  optional(p.grad_near).shape(p.z);
  optional(p.grad_penalty).axes(0);
  required(p.grad_z).shape(p.z).result();
}

void check(const Gather& p) {
  required(p.source);
  require(p.source, p.source.ndim > 0, "must have an axis of rows");
  required(p.rows).axes(1).dtype(DType::i64).contiguous();
  Shape taken(p.source);
  taken.size[0] = p.rows.size[0];
  required(p.out).shape(taken).contiguous();
}

void check(const Shuffle& p) {
  required(p.out).axes(1).dtype(DType::i64).contiguous();
  require(p.n, p.n >= 0 && p.n <= Index(1) << 62, "must be from 0 to 2^62");
  require(p.start, p.start >= 0 && p.start <= p.n - p.out.numel(),
          "must leave room for out's entries below n");
}

void require_device(const Tensor& tensor, const Place& place) {
  const int expected = takes_gpu_memory() ? place.device : Tensor::kCpu;
  if (!tensor || tensor.device == expected) return;
  const auto name = [](int device) {
    return device == Tensor::kCpu ? std::string("cpu") : "cuda:" + std::to_string(device);
  };
  throw Fault{&tensor, "must be on " + name(expected) + ", not " + name(tensor.device)};
}

// The name of the field, or of the entry of a list of tensors, at this address.
template <class Arguments>
std::string name_at(const Arguments& p, const void* address) {
  const std::vector<std::string> names = field_names<Arguments>();
  auto name = names.begin();
  std::string found;
  for_each_field(p, [&](const auto& field) {
    if (&field == address) found = *name;
    if constexpr (std::is_same_v<decltype(field), const Tensors&>) {
      for (std::size_t i = 0; i < field.size(); ++i) {
        if (&field[i] == address) found = *name + "[" + std::to_string(i) + "]";
      }
    }
    ++name;
  });
  return found;
}

}  // namespace

void check_arguments(const Kernel& kernel, const Place& place) {
  std::visit(
      [&](const auto& p) {
        try {
          for_each_tensor(p, [&](const Tensor& tensor) { require_device(tensor, place); });
          check(p);
        } catch (const Fault& fault) {
          throw std::invalid_argument(std::string(p.kName) + ": " + name_at(p, fault.field) + " " +
                                      fault.problem);
        }
      },
      kernel);
}

void check_device(const char* name, const Tensor& tensor, const Place& place) {
  try {
    require_device(tensor, place);
  } catch (const Fault& fault) {
    throw std::invalid_argument(name + (" " + fault.problem));
  }
}

}  // namespace lv
