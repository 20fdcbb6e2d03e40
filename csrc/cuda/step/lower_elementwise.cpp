// The kernels that become maps and sums.
#include "cuda/step/lowering.h"

namespace lv::step {
namespace {

// A posterior's elements, with the inputs of Operation::kl.
struct Gaussian {
  Domain domain;
  Value mu, logvar, clamped_logvar, gap, prior_logvar;
  bool has_prior_logvar;
  std::vector<void*> key;

  Gaussian(const Graph& graph, const Posterior& p)
      : domain(graph.domain(p.mu)),
        mu(graph.load(p.mu, domain)),
        logvar(graph.load(p.logvar, domain)),
        clamped_logvar(p.clamped ? apply(Function::clamp, logvar, p.low, p.high) : logvar),
        gap(p.prior_mu ? mu - graph.load(p.prior_mu, domain) : mu),
        prior_logvar(p.prior_logvar ? graph.load(p.prior_logvar, domain) : Value(0)),
        has_prior_logvar(p.prior_logvar),
        key{p.mu.data, p.logvar.data, p.eps.data, p.seed.data} {}

  Value kl(Operation operation) const {
    return apply(operation, has_prior_logvar, gap, clamped_logvar, prior_logvar);
  }
};

// The seed travels through the slots as the bits of one float64 or two float32.
Value noise_of(const Graph& graph, const Tensor& seed) {
  Array words = graph.flat(seed);
  words.dtype = graph.dtype, words.step = 1;
  return apply(Operation::noise, 0, element_of(words),
               graph.dtype == DType::f32 ? element_of(words.column_range(1, 1)) : Value(0));
}

// A likelihood's elements. What the mask leaves out may be NaN.
struct Observed {
  Domain domain;
  Value nll, mask;

  Observed(const Graph& graph, const Observation& p)
      : domain(graph.domain(p.output, {p.output})),
        nll(apply(Operation::nll, int(p.likelihood), graph.load(p.output, domain),
                  graph.load(p.target, domain),
                  p.spread ? graph.load(p.spread, domain) : Value(0))),
        mask(p.mask ? graph.load(p.mask, domain) : Value(1)) {}

  Value masked(Value value) const { return mask.is(1) ? value : where(mask, value, 0); }
};

// The value that a tensor of this dtype holds for it.
Value converted(Value value, DType from, DType to) {
  return to == DType::boolean && from != DType::boolean ? where(value, 1, 0) : value;
}

}  // namespace

void Lowering::lower(const Gather& p) {
  const Array out = graph_.array(p.out), rows = graph_.flat(p.rows);
  Array source = graph_.array(p.source);
  if (source.table_pitch) throw Unsupported("the step gathers from an input");
  small(source.rows), small(graph_.scope.table_rows * out.rows);
  source.rows = out.rows, source.table_pitch = rows.table_pitch;
  source.row_numbers = reinterpret_cast<const Index*>(rows.data);
  graph_.map(out.rows, out.columns,
             {{out, converted(element_of(source), source.dtype, out.dtype)}});
}

void Lowering::lower(const Pointwise& p) {
  const Domain domain = graph_.domain(p.out, {p.a, p.b, p.c});
  const auto operand = [&](const Tensor& tensor, int i) {
    return tensor ? graph_.load(tensor, domain) : Value(p.constants[i]);
  };
  const Function f = p.function;
  const bool is_truth =
      f == Function::ge || f == Function::gt || f == Function::eq ||
      (f == Function::mul && p.a.dtype == DType::boolean && p.b.dtype == DType::boolean);
  const Value value = apply(f, operand(p.a, 0), operand(p.b, 1), operand(p.c, 2));
  graph_.map(domain.rows, domain.columns,
             {{graph_.array(p.out, domain),
               converted(value, is_truth ? DType::boolean : graph_.dtype, p.out.dtype)}});
}

void Lowering::lower(const Sum& p) {
  const Index outer = p.x.numel() / (p.summed * p.inner);
  Domain domain = graph_.domain(p.x, {p.x});
  if (p.inner == 1 && outer > 1) domain = Graph::by_rows(p.x);
  if (p.inner == 1 && p.summed > 1 && (outer == 1 || outer == domain.rows)) {
    return graph_.map_and_reduce(domain, {}, graph_.load(p.x, domain), p.out);
  }
  Array x = graph_.array(p.x, domain);
  if (!p.x.is_contiguous() || x.dtype != graph_.dtype || !x.is_strided()) {
    const Array dense = graph_.buffer(x.rows, x.columns, true);
    graph_.copy(x, dense);
    x = dense;
  }
  // The job's rows are the batch's, even where one of them holds several sums of a run of elements.
  const bool by_rows = p.inner == 1 && outer % domain.rows == 0;
  const Index rows = by_rows ? domain.rows : outer, columns = p.out.numel() / rows;
  graph_.sum(x.with_shape(rows, columns, columns * p.summed, by_rows ? p.summed : 1), p.summed,
             p.inner, graph_.flat(p.out).with_shape(rows, columns, columns, 1));
}

void Lowering::lower(const ReparameterizeKlForward& p) {
  if (p.z.numel() != p.in.mu.numel()) throw Unsupported("the step draws several samples of z");
  const Gaussian q(graph_, p.in);
  const Value kl = q.kl(Operation::kl), sigma = kl[0];
  const Value noise =
      sigma * (p.in.eps ? graph_.load(p.in.eps, q.domain) : noise_of(graph_, p.in.seed));
  const Array kept = noise_[q.key] = graph_.buffer(q.domain.rows, q.domain.columns);
  graph_.map_and_reduce(q.domain, {{graph_.array(p.z, q.domain), q.mu + noise}, {kept, noise}},
                        kl[1] * p.in.scale, p.kl);
}

void Lowering::lower(const ReparameterizeKlBackward& p) {
  if (p.grad_eps) throw Unsupported("the step needs the gradient of the noise");
  const Gaussian q(graph_, p.in);
  Value d_mu = 0, d_logvar = 0, d_prior_mu = 0, d_prior_logvar = 0;
  if (p.grad_z) {
    d_mu = graph_.load(p.grad_z, q.domain);
    d_logvar = d_mu * graph_.load(forward_pass(noise_, q.key)) * 0.5;
  }
  if (p.grad_kl) {
    const Value upstream = graph_.load(p.grad_kl, q.domain, Align::leading) * p.in.scale;
    const Value d_kl = q.kl(Operation::kl_gradient);
    d_mu = plus_product(d_mu, upstream, d_kl[0]);
    d_logvar = plus_product(d_logvar, upstream, d_kl[1]);
    d_prior_mu = upstream * d_kl[0] * -1, d_prior_logvar = upstream * d_kl[2];
  }
  if (p.in.clamped) d_logvar = where(equal(q.clamped_logvar, q.logvar), d_logvar, 0);
  const auto own = [&](const Tensor& tensor) { return graph_.array(tensor, q.domain); };
  graph_.map(q.domain.rows, q.domain.columns,
             {{own(p.grad_mu), d_mu},
              {own(p.grad_logvar), d_logvar},
              {own(p.grad_prior_mu), d_prior_mu},
              {own(p.grad_prior_logvar), d_prior_logvar}});
}

void Lowering::lower(const ReconstructionLossForward& p) {
  const Observed x(graph_, p.in);
  graph_.map_and_reduce(x.domain, {}, x.masked(x.nll[0] * p.in.scale), p.nll);
}

void Lowering::lower(const ReconstructionLossBackward& p) {
  if (p.grad_target) throw Unsupported("the step needs the gradient of a likelihood's target");
  const Observed x(graph_, p.in);
  const Index rows = x.domain.rows, columns = x.domain.columns;
  const Value upstream = graph_.load(p.grad_nll, x.domain, Align::leading) * p.in.scale;
  const Array d_spread =
      p.parts ? graph_.buffer(rows, columns, true) : graph_.array(p.grad_spread, x.domain);
  graph_.map(rows, columns,
             {{graph_.array(p.grad_output, x.domain), x.masked(upstream * x.nll[1])},
              {d_spread, x.masked(upstream * x.nll[2])}});
  if (!p.parts) return;
  // The first part takes every row, and the others stay zero.
  const Array all = graph_.flat(p.grad_spread), first = all.column_range(0, all.columns / p.parts);
  graph_.memory.clear(all.data, all.columns * all.item());
  graph_.sum(d_spread.with_shape(1, first.columns, 0, 1), rows * columns / first.columns,
             first.columns, first);
}

}  // namespace lv::step
