#include <pthread.h>

#include "cpu/cpu.h"
#include "saved.h"

namespace lv {
namespace {

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
bool forked = false;
[[maybe_unused]] const int on_fork = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

int usable_threads(int threads) { return forked ? 1 : threads; }

void run(const Kernel& kernel, const Place& place) {
  std::visit([&](const auto& p) { launch(p, usable_threads(place.threads)); }, kernel);
}

Index most_rows(Index, const std::vector<Index>&, bool, bool, int) { return INT64_MAX; }

Index mlp_saved_elements(const Network& network, Index rows) {
  const std::vector<Index> widths = network.widths(), outputs(widths.begin() + 1, widths.end());
  return mlp_saved(rows, network.groups(), outputs, network.activations);
}

bool takes_gpu_memory() { return false; }

const char* architectures() { return ""; }

}  // namespace lv
