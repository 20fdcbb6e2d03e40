// The arguments of every kernel: the contract between the bindings and a back end.
//
// Python launches a kernel by the names that are declared here, and bindings/checks.cpp holds its
// arguments to this contract. Inputs may have any dtype and strides; outputs are contiguous unless
// stated. Arithmetic is in float64 if the kernel's first input is, and else in float32; losses
// and `saved` have that dtype. saved.h has the sizes of `saved`.
#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "fields.h"
#include "tensor.h"

namespace lv {

using Tensors = std::vector<Tensor>;

LV_ENUM(Likelihood, squared_error, gaussian, bernoulli, poisson, negative_binomial)
LV_ENUM(Activation, identity, relu, leaky_relu, silu, tanh, sigmoid)

// SiLU's derivative cannot be recovered from its value, so it takes a second array.
LV_INLINE bool saves_derivative(Activation activation) { return activation == Activation::silu; }

// Exactly one of eps and seed is given. The priors broadcast to mu.
struct Posterior {
  Tensor mu, logvar, prior_mu, prior_logvar, eps, seed;
  bool clamped;
  double low, high;
  double scale;  // on the reduced KL
  LV_FIELDS(mu, logvar, prior_mu, prior_logvar, eps, seed, clamped, low, high, scale)
};

// z is [samples,] + mu's shape. kl keeps some leading axes of mu and sums the rest. A back end may
// keep the noise of z's first elements in `saved`, if it is given.
struct ReparameterizeKlForward {
  Posterior in;
  Tensor z, kl, saved;
  LV_KERNEL(reparameterize_kl_forward, in, z, kl, saved)
};

// One of the two incoming gradients may be absent, and any of the results. The priors' gradients
// have mu's shape.
struct ReparameterizeKlBackward {
  Posterior in;
  Index samples;
  Tensor saved, grad_z, grad_kl;
  Tensor grad_mu, grad_logvar, grad_prior_mu, grad_prior_logvar, grad_eps;
  LV_KERNEL(reparameterize_kl_backward, in, samples, saved, grad_z, grad_kl, grad_mu, grad_logvar,
            grad_prior_mu, grad_prior_logvar, grad_eps)
};

// Everything broadcasts to output. `spread` is the log variance or the log dispersion.
struct Observation {
  Tensor output, target, spread, mask;
  Likelihood likelihood;
  double scale;  // on the reduced loss
  LV_FIELDS(output, target, spread, mask, likelihood, scale)
};

// nll keeps some leading axes of output and sums the rest.
struct ReconstructionLossForward {
  Observation in;
  Tensor nll;
  LV_KERNEL(reconstruction_loss_forward, in, nll)
};

// Each result is optional and has output's shape. But if `parts` is not 0, grad_spread has that
// many rows, each the sum over some of output's rows.
struct ReconstructionLossBackward {
  Observation in;
  Tensor grad_nll;
  Tensor grad_output, grad_target, grad_spread;
  Index parts;
  LV_KERNEL(reconstruction_loss_backward, in, grad_nll, grad_output, grad_target, grad_spread,
            parts)
};

// A row of `output` has classes[c] logits for each column c, then a centre for each of the first
// `ordinal` columns, and then a log precision for each. `scores` has a value for each class of
// those columns. `target` and `mask` broadcast to cells().
struct Categories {
  Tensor output, target, scores, mask;
  std::vector<Index> classes;
  Index ordinal;
  double scale;  // on the reduced loss
  LV_FIELDS(output, target, scores, mask, classes, ordinal, scale)

  Index width() const { return output.size[output.ndim - 1]; }
  Index rows() const { return output.numel() / width(); }
  // Only its shape means anything: output's, with one element for each column in a row.
  Tensor cells() const {
    Tensor shape = output;
    shape.size[shape.ndim - 1] = classes.size();
    return shape;
  }
};

// nll keeps some leading axes of the cells and sums the rest. `saved` has output's shape, and a
// back end may leave the gradient in it, in an order of its own.
struct CategoricalLossForward {
  Categories in;
  Tensor nll, saved;
  LV_KERNEL(categorical_loss_forward, in, nll, saved)
};

// The result is optional.
struct CategoricalLossBackward {
  Categories in;
  Tensor saved, grad_nll, grad_output;
  LV_KERNEL(categorical_loss_backward, in, saved, grad_nll, grad_output)
};

// G independent MLPs on one input. weights[i] is [G, out, in] or [out, in], and biases[i] is
// [G, out], [out] or absent. `slope` belongs to leaky_relu.
struct Network {
  Tensors weights, biases;
  std::vector<Activation> activations;
  double slope;
  LV_FIELDS(weights, biases, activations, slope)

  int depth() const { return static_cast<int>(weights.size()); }
  Index groups() const { return weights[0].ndim == 3 ? weights[0].size[0] : 1; }
  Index inputs(int layer) const { return weights[layer].size[weights[layer].ndim - 1]; }
  Index outputs(int layer) const { return weights[layer].size[weights[layer].ndim - 2]; }
  // The input's width, and then each layer's.
  std::vector<Index> widths() const {
    std::vector<Index> all = {inputs(0)};
    for (int layer = 0; layer < depth(); ++layer) all.push_back(outputs(layer));
    return all;
  }
};

// The network reads x [B, D], then a one-hot code of each column of classes [B, C] with counts[c]
// places; a class out of range makes its row NaN. mask [G, D] says what each group reads of x.
struct MlpInput {
  Tensor x, classes, mask;
  std::vector<Index> counts;
  Network network;
  LV_FIELDS(x, classes, mask, counts, network)
};

// out is [B, G, width] or [B, width]. A back end may keep activations in `saved`, if it is given.
struct MlpForward {
  MlpInput in;
  Tensor out, saved;
  LV_KERNEL(mlp_forward, in, out, saved)
};

// Each result is optional. Parameter gradients have the arithmetic's dtype.
struct MlpBackward {
  MlpInput in;
  Tensor saved, grad_out;
  Tensor grad_x;
  Tensors grad_weights, grad_biases;
  LV_KERNEL(mlp_backward, in, saved, grad_out, grad_x, grad_weights, grad_biases)
};

// Attribute t has counts[t] classes and owns the next counts[t] - 1 coordinates of z [B, D], as
// many places of slope and bias, and as many label codes. Its adversary, group t, reads z and then
// the label codes, with its own of each set to zero. `weight` broadcasts to y [B, T].
//
// The losses are scalars, so their gradients are known but for a factor: the forward pass leaves
// them in `saved`, if it is given, as laid out by GuidanceLayout.
struct GuidanceLossForward {
  Tensor z, y, weight, slope, bias;
  std::vector<Index> counts;
  Network adversary;
  double excitation_weight;
  Tensor loss, excitation, inhibition, saved;
  LV_KERNEL(guidance_loss_forward, z, y, weight, slope, bias, counts, adversary, excitation_weight,
            loss, excitation, inhibition, saved)
};

// `grads` is z, slope, bias, the adversary's weights and its biases. All are written. The incoming
// gradients are optional.
struct GuidanceLossBackward {
  Tensor saved, grad_loss, grad_excitation, grad_inhibition;
  double excitation_weight, reversal;
  Tensors grads;
  LV_KERNEL(guidance_loss_backward, saved, grad_loss, grad_excitation, grad_inhibition,
            excitation_weight, reversal, grads)
};

// Offsets into `saved`: d excitation / d z, then, in the order of GuidanceLossBackward::grads,
// d inhibition / d z and the gradient of each parameter's own loss.
struct GuidanceLayout {
  Index excited = 0, inhibited, slope, bias, end;
  std::vector<Index> weights, biases;

  explicit GuidanceLayout(const GuidanceLossForward& p)
      : inhibited(p.z.numel()),
        slope(2 * inhibited),
        bias(slope + p.slope.numel()),
        end(bias + p.bias.numel()) {
    for (const Tensor& w : p.adversary.weights) weights.push_back(end), end += w.numel();
    for (const Tensor& b : p.adversary.biases) biases.push_back(end), end += b.numel();
  }
};

// One step on contiguous tensors, in place; the moments have the arithmetic's dtype. `schedule` is
// float64 [rows, 2]: the learning rate over Adam's first bias correction, and 1 / sqrt of the
// second. Each parameter names its row, because some may have taken fewer steps than others.
struct Adam {
  Tensors parameters, grads, first_moments, second_moments;
  std::vector<double> rates;
  Tensor schedule;
  std::vector<Index> schedule_rows;
  LV_KERNEL(adam, parameters, grads, first_moments, second_moments, rates, schedule, schedule_rows)
};

// sums [2, K, G] holds those of the guided coordinates of mu [B, D] per class, then row counts.
// out = decay * sums + this batch's. Missing labels and non-finite values are left out.
struct ClassSums {
  Tensor mu, y, sums;
  std::vector<Index> counts;
  double decay;
  Tensor out;
  LV_KERNEL(class_sums, mu, y, sums, counts, decay, out)
};

// The warp kernels count pixels in floating point, which is exact while (H + kWarpBorder) *
// (W + kWarpBorder) is at most kMaxWarpPixels.
constexpr Index kWarpBorder = 3, kMaxWarpPixels = 1 << 21;

// Bilinear resampling of image [B, C, H, W] under pose [B, 4]: shift in x and y, log scale, angle.
struct WarpForward {
  Tensor image, pose, out;
  LV_KERNEL(warp_forward, image, pose, out)
};
struct WarpBackward {
  Tensor image, pose, grad_out, grad_image, grad_pose;
  LV_KERNEL(warp_backward, image, pose, grad_out, grad_image, grad_pose)
};

// out = f(a, b, c), broadcast; out may be strided. An absent operand is its entry of `constants`.
LV_ENUM(Function, copy, add, mul, div, exp, log, sqrt, clamp, where, ge, gt, eq)
struct Pointwise {
  Function function;
  Tensor a, b, c;
  std::vector<double> constants;
  Tensor out;
  LV_KERNEL(pointwise, function, a, b, c, constants, out)
};

// x is [outer, summed, inner]; out is the sum over its middle axis.
struct Sum {
  Tensor x;
  Index summed, inner;
  Tensor out;
  LV_KERNEL(sum, x, summed, inner, out)
};

// x [B, F] as squeezed standard scores (math/standardize.h), which are 0 where the mask is. shift,
// scale and reach are [F]. log_jacobian [B] sums log(dx / d out) over a row's observed features.
struct Standardize {
  Tensor x, shift, scale, reach, mask, out, log_jacobian;
  LV_KERNEL(standardize, x, shift, scale, reach, mask, out, log_jacobian)
};

// out = log(e^x + e^floor) for vectors; or, if there is a grad_out, the gradient of x.
struct SoftFloor {
  Tensor x, floor, grad_out, out;
  LV_KERNEL(soft_floor, x, floor, grad_out, out)
};

// near = clamp(z [B, D], -reach, reach), and penalty = |z - near|^2 / B. For logvar [B, any] and a
// scalar beta, 1 if absent, weight [B, 1] = sqrt(sharpness * beta * sum(e^-logvar - 1)), kept from
// 1 to `most`. It has no gradient.
constexpr double kLeastLogvar = -30;
struct ConfineForward {
  Tensor z, logvar, beta;
  double reach, sharpness, most;
  Tensor near, penalty, weight;
  LV_KERNEL(confine_forward, z, logvar, beta, reach, sharpness, most, near, penalty, weight)
};
struct ConfineBackward {
  Tensor z;
  double reach;
  Tensor grad_near, grad_penalty, grad_z;
  LV_KERNEL(confine_backward, z, reach, grad_near, grad_penalty, grad_z)
};

// out[i] = source[rows[i]], for int64 rows in range.
struct Gather {
  Tensor source, rows, out;
  LV_KERNEL(gather, source, rows, out)
};

// out = entries [start, start + len(out)) of the permutation of [0, n) that `key` names. CPU only.
struct Shuffle {
  Index n, start, key;
  Tensor out;
  LV_KERNEL(shuffle, n, start, key, out)
};

using Kernel =
    std::variant<ReparameterizeKlForward, ReparameterizeKlBackward, ReconstructionLossForward,
                 ReconstructionLossBackward, CategoricalLossForward, CategoricalLossBackward,
                 MlpForward, MlpBackward, GuidanceLossForward, GuidanceLossBackward, Adam,
                 ClassSums, WarpForward, WarpBackward, Pointwise, Sum, Standardize, SoftFloor,
                 ConfineForward, ConfineBackward, Gather, Shuffle>;

// Calls visit(tensor) on each tensor of a kernel's struct, whether it was given or left out.
template <class Arguments, class Visit>
void for_each_tensor(Arguments& arguments, Visit visit) {
  for_each_field(arguments, [&](auto& field) {
    using Field = std::decay_t<decltype(field)>;
    if constexpr (std::is_same_v<Field, Tensor>) {
      visit(field);
    } else if constexpr (std::is_same_v<Field, Tensors>) {
      for (auto& tensor : field) visit(tensor);
    }
  });
}

// Where a kernel runs: on `threads` CPU threads, or on a GPU's stream with working memory that
// `allocate` takes from torch and that lasts as long as the kernel.
struct Place {
  int threads = 1;
  int device = 0;
  void* stream = nullptr;
  std::function<void*(Index bytes)> allocate;
  bool allow_tf32 = false;  // whether a GPU may round the factors of float32 products
};

// Each back end defines these, and is linked with the bindings into a module of its own.
void run(const Kernel& kernel, const Place& place);
// The most rows on which the kernels are the faster way to run such networks, as MlpForward's or as
// the guidance's adversaries. `widths` starts with the input's.
Index most_rows(Index groups, const std::vector<Index>& widths, bool is_guidance, bool is_double,
                int device);
// The size of MlpForward::saved. saved.h has both back ends' layouts.
Index mlp_saved_elements(const Network& network, Index rows);
// Whether tensors must be on the place's GPU. If not, they must be on the CPU.
bool takes_gpu_memory();
// The GPU architectures that were compiled, comma-separated.
const char* architectures();

}  // namespace lv
