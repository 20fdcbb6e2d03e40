// A call is planned once for its shapes, strides and options, on relative addresses (jobs.h). The
// plan stays on the GPU, so a later call costs one allocation and its launches, and a CUDA graph
// can capture it.
#include "cuda/step/call.h"

#include <cstring>
#include <map>
#include <mutex>

#include "cuda/step/lowering.h"
#include "cuda/step/runtime.h"

namespace lv::step {
namespace {

// The bases of a call's addresses. Each of its tensors has one of its own, after these.
enum { kConstants = 1, kWorkspace, kFirstTensor };
// A plan depends on each tensor's address modulo this.
constexpr std::uintptr_t kAlignment = 16;
// Beyond either limit, the plans that no graph has captured are dropped.
constexpr std::size_t kMostPlans = 2048, kMostPlanBytes = 64 << 20;

std::uintptr_t misalignment(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data) % kAlignment;
}

// Calls visit(tensor, base) on each tensor that was given.
template <class AnyKernel, class Visit>
void for_each_base(AnyKernel& kernel, Visit visit) {
  int base = kFirstTensor;
  const auto visit_given = [&](auto& tensor) {
    if (!tensor) return;
    if (base == kMostBases) throw Unsupported("the call has too many tensors for the CUDA kernels");
    visit(tensor, base++);
  };
  std::visit([&](auto& arguments) { for_each_tensor(arguments, visit_given); }, kernel);
}

// All that a plan depends on.
class Key {
 public:
  Key(const Kernel& kernel, const Place& place) {
    words.reserve(256);
    add(place.device), add(place.allow_tf32), add(kernel.index());
    const auto add_field = [&](const auto& field) { add(field); };
    std::visit([&](const auto& arguments) { for_each_field(arguments, add_field); }, kernel);
  }

  std::vector<Index> words;

 private:
  template <class Value>
  void add(Value value) {
    words.push_back(Index(value));
  }
  void add(double value) { std::memcpy(&words.emplace_back(), &value, sizeof value); }
  void add(const Tensor& tensor) {
    add(tensor.ndim);
    if (!tensor) return;
    add(tensor.dtype), add(misalignment(tensor));
    for (int d = 0; d < tensor.ndim; ++d) add(tensor.size[d]), add(tensor.stride[d]);
  }
  template <class Value>
  void add(const std::vector<Value>& values) {
    add(values.size());
    for (const Value& value : values) add(value);
  }
};

class CallMemory : public Memory {
 public:
  void* allocate(Index bytes) override {
    const Index offset = round_up(workspace_bytes, 256);
    workspace_bytes = offset + bytes;
    return relative_address(kWorkspace, offset);
  }

  void clear(void*, Index) override { throw Unsupported("the kernel runs only within a step"); }

  Index workspace_bytes = 0;
  std::vector<char> constants;

 private:
  void* upload_bytes(const void* data, Index bytes) override {
    const Index offset = round_up(constants.size(), kAlignment);
    constants.resize(offset + bytes);
    std::memcpy(constants.data() + offset, data, bytes);
    return relative_address(kConstants, offset);
  }
};

Scope scope_of(const Kernel& kernel, const Place& place) {
  Scope scope;
  for_each_base(kernel, [&](const Tensor& tensor, int) { scope.outputs.push_back(tensor); });
  const Tensor& first = scope.outputs.at(0);
  scope.dtype = first.is_double() ? DType::f64 : DType::f32;
  scope.batch = first.ndim > 0 ? first.size[0] : 0, scope.allow_tf32 = place.allow_tf32;
  if (const auto* p = std::get_if<MlpBackward>(&kernel)) scope.parameters = p->in.network.weights;
  if (const auto* p = std::get_if<GuidanceLossForward>(&kernel))
    scope.parameters = p->adversary.weights;
  return scope;
}

class Call {
 public:
  Call(Kernel kernel, const Place& place) {
    for_each_base(kernel, [](Tensor& tensor, int base) {
      tensor.data = relative_address(base, misalignment(tensor));
    });
    const Scope scope = scope_of(kernel, place);
    const Device device = device_at(place.device, scope.dtype);
    CallMemory memory;
    Graph graph(scope, device, memory);
    Lowering(graph).lower_call(kernel);
    launches_ = plan(graph, graph.nodes);
    const int* const table_row = memory.upload(std::vector<int>{0});

    dtype_ = scope.dtype, overlaps_ = device.overlaps_launches;
    workspace_bytes_ = memory.workspace_bytes, resident_bytes = memory.constants.size();
    constants_ = resident_copy(memory.constants);
    const auto resident = [&](auto* relative) {
      return reinterpret_cast<decltype(relative)>(constants_.get() + offset_of(relative));
    };
    for (PlannedLaunch& launch : launches_) {
      LaunchArguments& arguments = launch.arguments;
      arguments.blocks = resident(arguments.blocks), arguments.row = resident(table_row);
      arguments.records = resident(arguments.records);
    }
  }

  void run(const Kernel& kernel, const Place& place) const {
    Bases bases{};
    bases.at[kConstants] = constants_.get();
    if (workspace_bytes_)
      bases.at[kWorkspace] = static_cast<char*>(place.allocate(workspace_bytes_));
    for_each_base(kernel, [&](const Tensor& tensor, int base) {
      bases.at[base] = tensor.as<char>() - misalignment(tensor);
    });
    for (const PlannedLaunch& launch : launches_) {
      LaunchArguments arguments = launch.arguments;
      arguments.bases = bases;
      start(launch, arguments, dtype_, place, overlaps_ && &launch != launches_.data());
    }
  }

  std::size_t resident_bytes;

 private:
  DType dtype_;
  bool overlaps_;
  Index workspace_bytes_;
  std::shared_ptr<char> constants_;
  std::vector<PlannedLaunch> launches_;
};

class Calls {
 public:
  std::shared_ptr<const Call> find(const Kernel& kernel, const Place& place) {
    const Key key(kernel, place);
    const bool is_captured = is_capturing(place);
    const std::lock_guard lock(mutex_);
    if (const auto found = captured_.find(key.words); found != captured_.end())
      return found->second;
    auto found = others_.find(key.words);
    if (found == others_.end()) {
      // Freeing waits for the whole GPU, which a capture forbids.
      if (!is_captured && (others_.size() >= kMostPlans || bytes_ >= kMostPlanBytes)) {
        others_.clear(), bytes_ = 0;
      }
      found = others_.emplace(key.words, std::make_shared<Call>(kernel, place)).first;
      bytes_ += found->second->resident_bytes;
    }
    return is_captured ? captured_.insert(others_.extract(found)).position->second : found->second;
  }

 private:
  std::mutex mutex_;
  // A graph may be replayed at any time, so its plans are kept for good.
  std::map<std::vector<Index>, std::shared_ptr<const Call>> captured_, others_;
  std::size_t bytes_ = 0;
};

}  // namespace

void run_call(const Kernel& kernel, const Place& place) {
  static Calls& calls = *new Calls;  // never destroyed, because CUDA may shut down first
  calls.find(kernel, place)->run(kernel, place);
}

}  // namespace lv::step
