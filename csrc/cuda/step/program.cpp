// A step on a GPU: the kernels are lowered to nodes (lowering.h), which are tiled (tiling.h),
// scheduled (schedule.h) and encoded (plan.h).
#include "program.h"

#include "cuda/step/lowering.h"
#include "cuda/step/runtime.h"

namespace lv {
namespace step {
namespace {

DType dtype_of(const Step& step) {
  const Tensors& parameters = step.update().parameters;
  const DType dtype = parameters.empty() ? DType::boolean : parameters[0].dtype;
  const auto differs = [&](const Tensor& parameter) { return parameter.dtype != dtype; };
  if ((dtype != DType::f32 && dtype != DType::f64) ||
      std::any_of(parameters.begin(), parameters.end(), differs)) {
    throw Unsupported("the parameters are not all float32 or all float64");
  }
  return dtype;
}

Scope scope_of(const Step& step) {
  Scope scope;
  scope.is_step = true;
  scope.dtype = dtype_of(step), scope.allow_tf32 = step.allow_tf32;
  scope.parameters = step.update().parameters, scope.state = step.state;
  scope.inputs = step.inputs, scope.table_rows = step.rows;
  for (const Link& link : step.outputs) scope.outputs.push_back(link.table);
  scope.batch = step.batch();
  return scope;
}

class CudaProgram : public Program {
 public:
  CudaProgram(const Step& step, const Place& place)
      : dtype_(dtype_of(step)), device_(device_at(place.device, dtype_)) {
    StepMemory memory(place);
    Graph graph(scope_of(step), device_, memory);
    Lowering(graph).lower_step(step);
    preamble_ = plan(graph, graph.preamble), launches_ = plan(graph, graph.nodes);
    const auto is_kernel = std::mem_fn(&PlannedLaunch::is_kernel);
    if (std::count_if(launches_.begin(), launches_.end(), is_kernel) < 2)
      launches_.push_back(plan(graph, {})[0]);

    // No launch may write the row number that its own blocks read. So the first launch hands it on
    // to the others, and the last one writes the next step's.
    int* const zero = static_cast<int*>(memory.allocate(3 * sizeof(int)));
    int *const for_first = zero + 1, *const for_others = zero + 2;
    for (PlannedLaunch& launch : preamble_)
      launch.arguments.row = zero, launch.arguments.next = for_first;
    for (PlannedLaunch& launch : launches_) launch.arguments.row = for_others;
    LaunchArguments& first = std::find_if(launches_.begin(), launches_.end(), is_kernel)->arguments;
    LaunchArguments& last =
        std::find_if(launches_.rbegin(), launches_.rend(), is_kernel)->arguments;
    first.row = for_first, first.next = for_others;
    last.next = for_first, last.advance = 1;
  }

  void begin(const Place& place) override {
    set_device(place.device);
    for (const PlannedLaunch& launch : preamble_) start(launch, place, false);
  }

  void run(Index steps, const Place& place, const Callbacks& callbacks) override {
    set_device(place.device);
    bool follows_own_kernel = false;
    for (Index step = 0; step < steps; ++step) {
      std::size_t products = 0;
      for (const PlannedLaunch& launch : launches_) {
        if (launch.is_kernel()) {
          start(launch, place, follows_own_kernel);
        } else if (launch.is_all_reduce) {
          callbacks.all_reduce();
        } else {
          callbacks.multiply(products++);
        }
        follows_own_kernel = launch.is_kernel();
      }
    }
  }

  std::vector<Product> products() const override {
    std::vector<Product> found;
    for (const PlannedLaunch& launch : launches_) {
      if (launch.product) found.push_back(*launch.product);
    }
    return found;
  }

  std::vector<std::vector<std::string>> describe() const override {
    std::vector<std::vector<std::string>> jobs;
    for (const PlannedLaunch& launch : launches_) jobs.push_back(launch.jobs);
    return jobs;
  }

 private:
  void start(const PlannedLaunch& launch, const Place& place, bool overlap) const {
    step::start(launch, launch.arguments, dtype_, place, overlap && device_.overlaps_launches);
  }

  const DType dtype_;
  const Device device_;
  std::vector<PlannedLaunch> preamble_, launches_;
};

}  // namespace
}  // namespace step

std::unique_ptr<Program> compile(Step step, const Place& place) {
  step::set_device(place.device);
  return std::make_unique<step::CudaProgram>(step, place);
}

}  // namespace lv
