// One kernel call, outside a recorded step, on the step's engine.
#pragma once

#include "kernels.h"

namespace lv::step {

// The kernel's first tensor decides the arithmetic's dtype, and its first axis is the batch. No
// result may share memory with another of the kernel's tensors.
void run_call(const Kernel& kernel, const Place& place);

}  // namespace lv::step
