// The small kernels that the models use around the ops: each is a map, or a map and a sum.
#include <cmath>

#include "cuda/step/lowering.h"

namespace lv::step {
namespace {

Value clamp(Value x, double low, double high) { return apply(Function::clamp, x, low, high); }

}  // namespace

void Lowering::lower(const Standardize& p) {
  const Domain domain = Graph::by_rows(p.x);
  const auto load = [&](const Tensor& tensor) { return graph_.load(tensor, domain); };
  const Value y =
      apply(Operation::standardize, 0, load(p.x) - load(p.shift), load(p.scale), load(p.reach));
  const auto masked = [&](Value value) { return p.mask ? where(load(p.mask), value, 0) : value; };
  graph_.map_and_reduce(domain, {{graph_.array(p.out, domain), masked(y[0])}}, masked(y[1]),
                        p.log_jacobian);
}

void Lowering::lower(const SoftFloor& p) {
  const auto load = [&](const Tensor& tensor) { return graph_.load(graph_.flat(tensor)); };
  const Value y = apply(Operation::soft_floor, 0, load(p.x), load(p.floor));
  graph_.map(1, p.x.numel(), {{graph_.flat(p.out), p.grad_out ? load(p.grad_out) * y[1] : y[0]}});
}

void Lowering::lower(const ConfineForward& p) {
  const Domain domain = Graph::by_rows(p.z), free = Graph::by_rows(p.logvar);
  const Value z = graph_.load(p.z, domain), near = clamp(z, -p.reach, p.reach), far = z - near;
  graph_.map_and_reduce(domain, {{graph_.array(p.near, domain), near}},
                        far * far * (1.0 / domain.rows), p.penalty);

  const Value logvar = clamp(graph_.load(p.logvar, free), kLeastLogvar, INFINITY);
  graph_.map_and_reduce(free, {}, apply(Function::exp, logvar * -1) + -1, p.weight);
  const Array weight = graph_.array(p.weight);
  const Value beta = p.beta ? graph_.load(graph_.flat(p.beta)) : Value(1);
  const Value square = clamp(graph_.load(weight) * beta * p.sharpness, 1, p.most * p.most);
  graph_.map(domain.rows, 1, {{weight, apply(Function::sqrt, square)}});
}

void Lowering::lower(const ConfineBackward& p) {
  const Domain domain = Graph::by_rows(p.z);
  const auto load = [&](const Tensor& grad) { return grad ? graph_.load(grad, domain) : Value(0); };
  const Value z = load(p.z), near = clamp(z, -p.reach, p.reach);
  const Value pulled = load(p.grad_penalty) * (2.0 / domain.rows) * (z - near);
  graph_.map(domain.rows, domain.columns,
             {{graph_.array(p.grad_z, domain), where(equal(z, near), load(p.grad_near), pulled)}});
}

}  // namespace lv::step
