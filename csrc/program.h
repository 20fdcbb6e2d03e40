// A recorded training step, and the program that a back end makes of it.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace lv {

// A contiguous table with one row for each step, and the tensor that the kernels know as that row.
struct Link {
  Tensor table, slot;
};

// The kernels run in order, and the last is the Adam update. A tensor that they write and that is
// neither an output, nor state, nor Adam's, need never reach memory.
struct Step {
  std::vector<Kernel> kernels;
  std::vector<Link> inputs, outputs;
  Index rows = 0;  // that every table has
  Tensors state;
  bool allow_tf32 = false;
  // If it is given, several processes add up this buffer just before the update.
  Tensor shared_gradients;

  // The rows of the latent op, or 0 if there is none.
  Index batch() const {
    Index rows = 0;
    for (const Kernel& kernel : kernels) {
      const auto* latent = std::get_if<ReparameterizeKlForward>(&kernel);
      if (latent && latent->in.mu.ndim > 0) rows = latent->in.mu.size[0];
    }
    return rows;
  }
  Adam& update() { return std::get<Adam>(kernels.back()); }
  const Adam& update() const { return std::get<Adam>(kernels.back()); }
};

// out = left @ right, for matrices that are large enough to be left to torch and its cuBLAS.
struct Product {
  Tensor left, right, out;
};

// What a running program asks of Python. On a GPU, both happen on the program's stream.
struct Callbacks {
  std::function<void(std::size_t)> multiply;  // the program's product of this number
  std::function<void()> all_reduce;           // the shared gradients
};

class Program {
 public:
  virtual ~Program() = default;
  // Goes back to the tables' first row, and takes up any change that was made to the parameters.
  virtual void begin(const Place& place) = 0;
  // Runs the steps of the tables' next rows.
  virtual void run(Index steps, const Place& place, const Callbacks& callbacks) = 0;
  virtual std::vector<Product> products() const { return {}; }
  // The names of the jobs in each launch of a step.
  virtual std::vector<std::vector<std::string>> describe() const = 0;
};

// The back end cannot run this step. Python then runs it through autograd.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Each back end defines this. Memory from `place.allocate` must last as long as the program.
std::unique_ptr<Program> compile(Step step, const Place& place);

}  // namespace lv
