// The engine's calls to the CUDA runtime.
#pragma once

#include <memory>

#include "cuda/step/plan.h"

namespace lv::step {

void set_device(int index);
// The GPU must be the thread's current one. The kernels may then use all of its shared memory.
Device device_at(int index, DType dtype);

// With `overlap`, the launch's blocks may start early; see wait_for_previous_launch in kernel.cuh.
void start(const PlannedLaunch& launch, const LaunchArguments& arguments, DType dtype,
           const Place& place, bool overlap);

// A step's memory comes from torch, and its contents are set on the place's stream.
class StepMemory : public Memory {
 public:
  explicit StepMemory(const Place& place) : place_(place) {}

  void* allocate(Index bytes) override;
  void clear(void* data, Index bytes) override;

 private:
  void* upload_bytes(const void* data, Index bytes) override;

  const Place& place_;
};

// A copy on the current GPU that every stream can read at once. Making it waits for none of the
// caller's streams, and is no part of a graph that is being captured. Freeing it waits for the GPU.
std::shared_ptr<char> resident_copy(const std::vector<char>& bytes);
bool is_capturing(const Place& place);

}  // namespace lv::step
