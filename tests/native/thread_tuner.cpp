// ThreadTuner on made-up machines, with no clock.
#include "cpu/thread_tuner.h"

#include <cstdio>

namespace {

int failures = 0;

// seconds(threads, step) describes a machine. The run may lose `allowed` to the best choice.
template <class Seconds>
void check(const char* name, int limit, double allowed, Seconds seconds) {
  lv::ThreadTuner tuner;
  double spent = 0, ideal = 0;
  bool in_range = true;
  for (int step = 0; step < 20000; ++step) {
    const int threads = tuner.threads(limit);
    in_range &= 1 <= threads && threads <= limit;
    tuner.record(seconds(threads, step));
    double best = seconds(1, step);
    for (int n = limit; n > 1; n /= 2) best = std::min(best, seconds(n, step));
    spent += seconds(threads, step), ideal += best;
  }
  const bool ok = in_range && spent <= (1 + allowed) * ideal;
  failures += !ok;
  std::printf("%s %s: %.3f times the best\n", ok ? "ok  " : "FAIL", name, spent / ideal);
}

}  // namespace

int main() {
  check("one core", 1, 0, [](int, int) { return 1.0; });
  check("all threads help", 6, 0.015, [](int n, int) { return 1.0 / n; });
  check("none helps", 2, 0.015, [](int n, int) { return 1.0 + 0.3 * n; });
  check("eight of 64 help", 64, 0.03, [](int n, int) { return 1.0 / n + n / 64.0; });
  check("a core is taken for a while", 2, 0.1,
        [](int n, int step) { return n == 2 && step / 5000 == 1 ? 3.0 : 1.0 / n; });
  check("pauses", 2, 0.05, [](int n, int step) { return 1.0 / n + (step % 997 ? 0 : 100); });
  return failures;
}
