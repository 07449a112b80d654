#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/arithmetic.h"

namespace torch_ext {

// Work, in vector operations, that pays for waking one more thread (a few microseconds).
inline constexpr double kWorkPerThread = 12'000;

// One thread's contiguous part of some tasks. It keeps an image's rows in one core's cache from layer to layer.
struct alignas(64) Share {
  std::atomic<int64_t> claimed = 0;
  std::atomic<int64_t> stolen = 0;
};

// Works through share number `own`, and then helps with the others: cores of a shared machine differ in speed.
// Returns how many tasks it did.
template <class Work>
int64_t drain(Share* shares, int64_t parts, int64_t own, int64_t tasks, const Work& work) {
  int64_t done = 0;
  for (int64_t i = 0; i < parts; ++i) {
    const int64_t part = (own + i) % parts;
    const Range range = even_part(tasks, parts, part);
    // The owner works from the front and helpers from the back, so the claims never meet.
    for (int64_t next = range.begin; shares[part].claimed++ < range.size(); ++next, ++done) {
      work(part == own ? next : range.end - ++shares[part].stolen);
    }
  }
  return done;
}

// The host's thread pool. Drivers start no thread of their own.
struct Threads {
  using Body = void (*)(const void* context, int64_t part);

  int64_t count = 1;
  // Calls `body` once for each part in [0, parts), and rethrows what it throws.
  void (*run)(int64_t parts, Body body, const void* context) = nullptr;

  double work_per_thread = kWorkPerThread;

  Threads at_most(int64_t limit) const { return {smaller(count, limit), run, work_per_thread}; }

  Threads worth(double vector_operations) const {
    const double useful = vector_operations / work_per_thread;
    return useful >= static_cast<double>(count) ? *this : at_most(larger(1, static_cast<int64_t>(useful)));
  }

  // Gives each thread one contiguous Range of the tasks.
  template <class Work>
  void split(int64_t tasks, const Work& work) const {
    const int64_t parts = smaller(count, tasks);
    if (parts <= 0) return;
    if (parts == 1) return work(Range{0, tasks});
    const auto run_part = [&](int64_t part) { work(even_part(tasks, parts, part)); };
    run(
        parts, [](const void* context, int64_t part) { (*static_cast<decltype(&run_part)>(context))(part); },
        &run_part);
  }

  // Calls work(task) for each task.
  template <class Work>
  void share(int64_t tasks, const Work& work) const {
    const int64_t parts = smaller(count, tasks);
    if (parts <= 1 || parts == tasks) {
      return split(tasks, [&](Range range) {
        for (int64_t task = range.begin; task < range.end; ++task) work(task);
      });
    }
    std::vector<Share> shares(parts);
    split(parts, [&](Range own) { drain(shares.data(), parts, own.begin, tasks, work); });
  }
};

}  // namespace torch_ext
