// Threads and their working memory.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

#include "tensor.h"

// Torch's threads are those of GNU OpenMP, so the kernels call that library's stable interface
// themselves. From `#pragma omp`, Clang would make calls to its own library, and a second pool of
// threads would compete with torch's.
extern "C" {
void GOMP_parallel(void (*function)(void*), void* argument, unsigned threads, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num() noexcept;
int omp_get_num_threads() noexcept;
}

namespace lv {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Share `part` of `parts` nearly equal shares of [0, n), cut at multiples of `unit`.
inline Range share(Index n, Index part, Index parts, Index unit = 1) {
  if (parts == 1) return {0, n};
  const Index units = ceil_div(n, unit);
  return {least(n, units * part / parts * unit), least(n, units * (part + 1) / parts * unit)};
}

// One of `size` threads that all run the same code.
struct Team {
  int rank = 0, size = 1;

  Range share(Index n, Index unit = 1) const { return lv::share(n, rank, size, unit); }
  void sync() const {
    if (size > 1) GOMP_barrier();
  }
};

// Waking a team costs some microseconds, and more for a large one. Work that takes less, by its
// estimate in nanoseconds, stays on the caller. Sizes in between are not used, because OpenMP ends
// and restarts threads whenever the size changes.
inline int team_size(int threads, double nanoseconds) {
  return nanoseconds < 10000 + 500 * threads ? 1 : threads;
}

// body must not throw. The team may be smaller than asked.
template <class Body>
void parallel(int threads, Body body) {
  if (threads == 1) return body(Team{});
  const auto on_each_thread = [](void* shared) {
    (*static_cast<Body*>(shared))(Team{omp_get_thread_num(), omp_get_num_threads()});
  };
  GOMP_parallel(on_each_thread, &body, threads, 0);
}

// The calling thread's working memory, valid until its next call. Keeping it saves a kernel the
// page faults of fresh memory.
inline void* workspace(Index bytes) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  thread_local std::unique_ptr<Line[]> memory;
  thread_local Index capacity = 0;
  if (bytes > capacity) {
    capacity = 0;
    memory.reset();
    memory.reset(new Line[ceil_div(bytes, 64)]);
    capacity = bytes;
  }
  return memory.get();
}

}  // namespace lv
