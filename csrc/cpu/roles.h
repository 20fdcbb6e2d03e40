// What each kernel does with its tensors, as far as the phases of a step must know (phases.h).
#pragma once

#include <algorithm>

#include "kernels.h"

namespace lv {

class Roles {
 public:
  enum class Part {
    whole,  // any row of the kernel may touch any of it
    rows,   // a row of the kernel touches only that row of its first axis
    total,  // one number that is a sum over the rows
    parts,  // each of its rows is a sum over some of the kernel's
    late,   // a network's result that is made after the rows have been summed
  };
  struct Use {
    Tensor* tensor;
    bool writes;
    Part part;
  };

  Roles(Kernel& kernel, Index batch) : batch_(batch) {
    std::visit(
        [&](auto& p) {
          note(p);
          for_each_tensor(p, [&](Tensor& tensor) {
            const auto is_noted = [&](const Use& use) { return use.tensor == &tensor; };
            if (std::none_of(uses.begin(), uses.end(), is_noted)) add(tensor, false, Part::whole);
          });
        },
        kernel);
  }

  // Whether the kernel can run on some rows of the batch at a time. If not, no `part` counts.
  bool splits = false;
  std::vector<Use> uses;

 private:
  bool has_rows(const Tensor& tensor) const { return tensor.ndim > 0 && tensor.size[0] == batch_; }
  void add(Tensor& tensor, bool writes, Part part) {
    if (tensor) uses.push_back({&tensor, writes, part});
  }
  // Inputs that broadcast to the shape, whose first axis must be the batch.
  template <class... Inputs>
  void reads_like(const Tensor& shape, Inputs&... inputs) {
    splits = has_rows(shape);
    (add(inputs, false, inputs.ndim == shape.ndim && has_rows(inputs) ? Part::rows : Part::whole),
     ...);
  }
  // Inputs whose first axis is the batch, if it has that size.
  template <class... Inputs>
  void reads(Inputs&... inputs) {
    (add(inputs, false, has_rows(inputs) ? Part::rows : Part::whole), ...);
  }
  template <class... Results>
  void writes(Results&... results) {
    splits = splits && ((!results || has_rows(results)) && ...);
    (add(results, true, Part::rows), ...);
  }
  void reduces(Tensor& result) {
    result.numel() == 1 ? add(result, true, Part::total) : writes(result);
  }
  void writes_late(Tensors& results) {
    for (Tensor& result : results) add(result, true, Part::late);
  }

  // A kernel that is not listed may write to any of its tensors.
  template <class Arguments>
  void note(Arguments& p) {
    for_each_tensor(p, [&](Tensor& tensor) { add(tensor, true, Part::whole); });
  }

  void note(Gather& p) { reads_like(p.rows, p.rows), writes(p.out); }
  void note(Pointwise& p) { reads_like(p.out, p.a, p.b, p.c), writes(p.out); }
  void note(Sum& p) {
    reads_like(p.x, p.x), writes(p.out);
    splits = splits && p.x.numel() / batch_ % (p.summed * p.inner) == 0;
  }
  void note(SoftFloor& p) { writes(p.out); }
  void note(ClassSums& p) { writes(p.out); }
  void note(Standardize& p) { reads_like(p.x, p.x, p.mask), writes(p.out, p.log_jacobian); }
  void note(ConfineForward& p) {
    reads_like(p.z, p.z, p.logvar), writes(p.near, p.weight), reduces(p.penalty);
  }
  void note(ConfineBackward& p) { reads_like(p.z, p.z, p.grad_near), writes(p.grad_z); }
  void note(WarpForward& p) { reads_like(p.image, p.image), reads(p.pose), writes(p.out); }
  void note(WarpBackward& p) {
    reads_like(p.image, p.image, p.grad_out), reads(p.pose), writes(p.grad_image, p.grad_pose);
  }

  // The kept noise is flat, and is given mu's shape here.
  void note(Posterior& p, Index samples, Tensor& saved) {
    reads_like(p.mu, p.mu, p.logvar, p.prior_mu, p.prior_logvar, p.eps);
    splits =
        splits && samples == 1 && (p.eps ? p.eps.ndim == p.mu.ndim : saved.numel() == p.mu.numel());
    if (!splits || !saved) return;
    const Index width = saved.numel() / batch_;
    saved = {saved.data, saved.dtype, 2, {batch_, width}, {width, 1}};
  }
  void note(ReparameterizeKlForward& p) {
    note(p.in, p.z.numel() / std::max<Index>(p.in.mu.numel(), 1), p.saved);
    writes(p.z, p.saved), reduces(p.kl);
  }
  void note(ReparameterizeKlBackward& p) {
    note(p.in, p.samples, p.saved), reads(p.saved, p.grad_z, p.grad_kl);
    splits = splits && (!p.grad_z || p.grad_z.ndim == p.in.mu.ndim);
    writes(p.grad_mu, p.grad_logvar, p.grad_prior_mu, p.grad_prior_logvar, p.grad_eps);
  }

  void note(Observation& p) { reads_like(p.output, p.output, p.target, p.spread, p.mask); }
  void note(ReconstructionLossForward& p) { note(p.in), reduces(p.nll); }
  void note(ReconstructionLossBackward& p) {
    note(p.in), reads(p.grad_nll), writes(p.grad_output, p.grad_target);
    p.parts ? add(p.grad_spread, true, Part::parts) : writes(p.grad_spread);
  }

  void note(Categories& p) {
    reads_like(p.output, p.output, p.target, p.mask);
    splits = splits && p.output.ndim == 2;
  }
  void note(CategoricalLossForward& p) { note(p.in), writes(p.saved), reduces(p.nll); }
  void note(CategoricalLossBackward& p) {
    note(p.in), reads(p.saved, p.grad_nll), writes(p.grad_output);
  }

  void note(MlpInput& p) { reads_like(p.x, p.x), reads(p.classes); }
  void note(MlpForward& p) { note(p.in), writes(p.out), add(p.saved, true, Part::whole); }
  void note(MlpBackward& p) {
    note(p.in), reads(p.grad_out), writes(p.grad_x);
    writes_late(p.grad_weights), writes_late(p.grad_biases);
  }
  void note(GuidanceLossForward& p) {
    reads_like(p.z, p.z, p.y, p.weight), add(p.saved, true, Part::whole);
    for (Tensor* loss : {&p.loss, &p.excitation, &p.inhibition}) add(*loss, true, Part::late);
  }
  void note(GuidanceLossBackward& p) {
    splits = true, writes(p.grads[0]);
    for (std::size_t g = 1; g < p.grads.size(); ++g) add(p.grads[g], true, Part::late);
  }

  const Index batch_;
};

}  // namespace lv
