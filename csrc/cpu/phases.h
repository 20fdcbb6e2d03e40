// A step's kernels on the CPU, sorted so that the threads meet seldom.
//
//   prologue  what needs no row of the batch, such as the constants of the backward pass
//   rows      each thread takes its own rows through the networks and the losses, and back
//   columns   the threads share the weights' gradients, and their updates
//   epilogue  the sums of the losses, and whatever else needs all the rows
//
// The two phases in the middle are one parallel region, with one barrier between them. The others
// are ordinary kernels in their recorded order, and a kernel that fits nowhere else goes there. No
// result depends on the number of threads: a sum over rows is taken over fixed units of them.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "cpu/phased_network.h"
#include "cpu/roles.h"
#include "footprint.h"

namespace lv {

class Phases {
 public:
  // With a batch of 0, every kernel runs by itself.
  explicit Phases(Index batch) : batch_(batch) {}

  // Kernels come in their recorded order. `update` is optional, and as for launch(MlpBackward,
  // Adam). Both must last as long as the phases.
  void add(Kernel& kernel, const Adam* update);
  void run(int threads);
  // The kernels' names: those of the rows and of the columns together, and each other one's alone.
  std::vector<std::vector<std::string>> describe() const;

 private:
  struct Access : Footprint {
    bool writes;
  };
  using Accesses = std::vector<Access>;
  using Work = std::function<void()>;
  struct RowJob {
    std::string name;
    std::function<void(Range rows, std::vector<Work>&)> add_work;
  };
  struct WholeJob {
    std::vector<std::string> names;
    std::function<void(int threads)> run;
  };

  static Accesses accesses_of(const Roles& roles, bool on_rows, bool late);
  bool add_on_rows(Kernel& kernel, const Roles& roles, const Adam* update);
  bool add_network(Kernel& kernel, const Adam* update);
  void add_sliced(const Kernel& kernel, const Roles& roles);
  const std::vector<std::vector<Work>>& shares_for(int threads);

  const Index batch_;
  std::vector<WholeJob> prologue_, epilogue_;
  std::vector<RowJob> row_jobs_;
  std::vector<std::unique_ptr<PhasedNetwork>> networks_;
  std::vector<std::string> column_names_;
  Accesses by_rows_, by_later_phases_;
  std::deque<std::vector<double>> unit_sums_;
  std::map<int, std::vector<std::vector<Work>>> shares_;  // for each number of them
};

}  // namespace lv
