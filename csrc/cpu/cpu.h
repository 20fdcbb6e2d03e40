// The CPU kernels. Each is defined in the file of its op's name.
#pragma once

#include "kernels.h"

namespace lv {

void launch(const ReparameterizeKlForward&, int threads);
void launch(const ReparameterizeKlBackward&, int threads);
void launch(const ReconstructionLossForward&, int threads);
void launch(const ReconstructionLossBackward&, int threads);
void launch(const CategoricalLossForward&, int threads);
void launch(const CategoricalLossBackward&, int threads);
void launch(const MlpForward&, int threads);
void launch(const MlpBackward&, int threads);
void launch(const GuidanceLossForward&, int threads);
void launch(const GuidanceLossBackward&, int threads);
void launch(const Adam&, int threads);
// The two in one, where the update is of the network's weights, in order and in x's dtype. Their
// gradients may never reach memory, and the update's memory traffic hides behind the products.
void launch(const MlpBackward&, const Adam&, int threads);
void launch(const ClassSums&, int threads);
void launch(const WarpForward&, int threads);
void launch(const WarpBackward&, int threads);
void launch(const Pointwise&, int threads);
void launch(const Sum&, int threads);
void launch(const Standardize&, int threads);
void launch(const SoftFloor&, int threads);
void launch(const ConfineForward&, int threads);
void launch(const ConfineBackward&, int threads);
void launch(const Gather&, int threads);
void launch(const Shuffle&, int threads);

// Some rows of a batch, to which a kernel's tensors have been cut.
struct Slice {
  Index first_row, batch;
};
// The kernels whose results depend on where the rows are, or on how many there are in all. They run
// on the calling thread.
void launch(const ReparameterizeKlForward&, const Slice&);
void launch(const ConfineForward&, const Slice&);
void launch(const ConfineBackward&, const Slice&);

// One in a forked process, and otherwise `threads`.
int usable_threads(int threads);

}  // namespace lv
