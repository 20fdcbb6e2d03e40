#include "cuda/step/lowering.h"

namespace lv::step {
namespace {

template <class Arguments>
void refuse_empty_tensors(const Arguments& arguments) {
  for_each_tensor(arguments, [](const Tensor& tensor) {
    if (tensor && tensor.numel() == 0) throw Unsupported("a tensor is empty");
  });
}

Node warp_node(Graph& graph, JobKind kind, const Tensor& image, const Tensor& pose,
               const Tensor& out) {
  if (out.dtype != graph.dtype) throw Unsupported("an image has another dtype than the model");
  const Array images = graph.readable(graph.array(image)),
              poses = graph.readable(graph.array(pose));
  WarpJob job{};
  job.image = images.matrix(), job.pose = poses.matrix(), job.out = graph.array(out).matrix();
  job.height = small(image.size[2]), job.width = small(image.size[3]);
  return {kind,
          job,
          images.rows,
          images.columns,
          {Access::rows_of(images), Access::rows_of(poses)},
          {Access::elements_of(graph.array(out))}};
}

}  // namespace

void Lowering::lower_step(const Step& step) {
  for (const Kernel& kernel : step.kernels) {
    std::visit(
        [&](const auto& arguments) {
          refuse_empty_tensors(arguments);
          if constexpr (std::is_same_v<decltype(arguments), const Adam&>) {
            // The outputs' values may be computed from the parameters as they are now.
            for (const auto& [table, slot] : step.outputs) {
              Array row = graph_.flat(slot);
              row.data = table.template as<char>(), row.table_pitch = slot.numel() * row.item();
              graph_.copy(graph_.flat(slot), row);
            }
            if (const Tensor& shared = step.shared_gradients) {
              const Access all = Access::of(shared);
              graph_.add({JobKind::layer, AllReduce{}, 1, 1, {all}, {all}});
            }
          }
          lower(arguments);
        },
        kernel);
  }
  for (const Kernel& kernel : step.kernels) {
    const Gather* const gather = std::get_if<Gather>(&kernel);
    if (gather && (graph_.is_written(Access::of(gather->source)) ||
                   graph_.is_written(Access::of(gather->rows)))) {
      throw Unsupported("the step gathers by or from a tensor that it writes");
    }
  }
  graph_.remove_unused_work();
}

void Lowering::lower_call(const Kernel& kernel) {
  std::visit([&](const auto& arguments) { refuse_empty_tensors(arguments), lower(arguments); },
             kernel);
  graph_.remove_unused_work();
}

void Lowering::lower(const WarpForward& p) {
  graph_.add(warp_node(graph_, JobKind::warp_forward, p.image, p.pose, p.out));
}

void Lowering::lower(const WarpBackward& p) {
  Node node = warp_node(graph_, JobKind::warp_backward, p.image, p.pose, p.grad_image);
  const Array grad_out = graph_.readable(graph_.array(p.grad_out));
  const Array d_pose = graph_.buffer(node.rows, 4 * node.columns);
  node.as<WarpJob>()->in = grad_out.matrix(),
  node.as<WarpJob>()->d_pose = d_pose.matrix(node.columns);
  node.reads.push_back(Access::rows_of(grad_out)), node.writes.push_back(Access::rows_of(d_pose));
  graph_.add(node);
  graph_.sum(d_pose.with_shape(node.rows, 4, d_pose.pitch, node.columns), node.columns, 1,
             graph_.array(p.grad_pose));
}

}  // namespace lv::step
