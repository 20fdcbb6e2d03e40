// The categorical likelihood: one job each way.
#include "cuda/step/lowering.h"

namespace lv::step {
namespace {

// `out` takes each row and column's loss or, with `grad_nll`, the output's gradient.
void add_job(Graph& graph, const Categories& p, const Tensor& grad_nll, const Array& out) {
  if (p.output.ndim != 2) throw Unsupported("categorical logits have more than two axes");
  if (out.dtype != graph.dtype) throw Unsupported("logits have another dtype than the model");
  const Domain cells = Graph::by_rows(p.cells());
  std::vector<Access> reads;
  const auto for_each_cell = [&](const Tensor& tensor, Align align) -> Matrix {
    if (!tensor) return {};
    const Array array = graph.readable(graph.array(tensor, cells, align).collapsed()).collapsed();
    reads.push_back(Access::elements_of(array));
    return array.matrix(array.step);
  };
  CategoricalLossJob job{};
  job.labels = for_each_cell(p.target, Align::trailing);
  job.mask = for_each_cell(p.mask, Align::trailing);
  job.upstream = for_each_cell(grad_nll, Align::leading);
  const Array output = graph.readable(graph.array(p.output));
  job.output = output.matrix(), reads.push_back(Access::rows_of(output));
  if (p.scores) {
    const Array scores = graph.readable(graph.flat(p.scores));
    job.scores = scores.matrix(), reads.push_back(Access::anywhere(scores));
  }
  std::vector<int> first{0};
  for (const Index count : p.classes) first.push_back(small(first.back() + count));
  job.first = graph.memory.upload(first), job.first_centre = first.back();
  job.out = out.matrix(), job.ordinal = small(p.ordinal), job.scale = p.scale;
  graph.add(
      {JobKind::categorical_loss, job, cells.rows, cells.columns, reads, {Access::rows_of(out)}});
}

}  // namespace

void Lowering::lower(const CategoricalLossForward& p) {
  const Domain cells = Graph::by_rows(p.in.cells());
  const Array terms = graph_.buffer(cells.rows, cells.columns);
  add_job(graph_, p.in, {}, terms);
  graph_.map_and_reduce(cells, {}, graph_.load(terms) * p.in.scale, p.nll);
}

void Lowering::lower(const CategoricalLossBackward& p) {
  if (p.grad_output) add_job(graph_, p.in, p.grad_nll, graph_.array(p.grad_output));
}

}  // namespace lv::step
