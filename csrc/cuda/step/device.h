// What the planner knows of a GPU, and the memory that it takes there.
#pragma once

#include <vector>

#include "kernels.h"

namespace lv::step {

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that a block may have
  bool has_tensor_cores, has_fast_tf32, overlaps_launches;
};

// A step's memory lasts as long as its program, and starts as zeros. A single call's working memory
// is new each time and holds anything, and its addresses are relative (jobs.h).
class Memory {
 public:
  virtual ~Memory() = default;

  virtual void* allocate(Index bytes) = 0;
  // Sets memory to zero once, before the first step.
  virtual void clear(void* data, Index bytes) = 0;

  template <class Value>
  Value* upload(const std::vector<Value>& values) {
    if (values.empty()) return nullptr;
    return static_cast<Value*>(upload_bytes(values.data(), values.size() * sizeof(Value)));
  }

 private:
  virtual void* upload_bytes(const void* data, Index bytes) = 0;
};

}  // namespace lv::step
