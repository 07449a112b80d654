#include "bindings/threads.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <exception>

#include "ops/settings.h"

// A pragma would make the compiler link its own OpenMP runtime, which need not be the one that PyTorch has loaded.
// These names are found through PyTorch's library instead. Every runtime for Linux exports them.
extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming)
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
}

namespace torch_ext {
namespace {

struct Region {
  int64_t parts = 0;
  Threads::Body body = nullptr;
  const void* context = nullptr;
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;  // the first
};

void run_share(void* data) {
  Region& region = *static_cast<Region*>(data);
  try {
    for (int64_t part = omp_get_thread_num(); part < region.parts; part += omp_get_num_threads())
      region.body(region.context, part);
  } catch (...) {
    if (!region.failed.exchange(true)) region.error = std::current_exception();
  }
}

// It takes the whole team, as ATen does, since a smaller one would make the runtime end threads and start them again.
void run_on_aten_pool(int64_t parts, Threads::Body body, const void* context) {
  at::internal::lazy_init_num_threads();
  Region region{parts, body, context};
  GOMP_parallel(run_share, &region, 0, 0);
  if (region.error) std::rethrow_exception(region.error);
}

}  // namespace

Context aten_context() {
  return current_context({at::in_parallel_region() ? 1 : at::get_num_threads(), run_on_aten_pool});
}

}  // namespace torch_ext
