#include "bindings/threads.h"

#include <ATen/Parallel.h>

#include "ops/settings.h"

#if !defined(_OPENMP) && !defined(__clang_analyzer__)
#error "Without -fopenmp, at::parallel_for is silently serial"
#endif

namespace torch_ext {
namespace {

void run_on_aten_pool(int64_t parts, Threads::Body body, const void* context) {
  at::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) body(context, part);
  });
}

}  // namespace

Context aten_context() {
  return current_context({at::in_parallel_region() ? 1 : at::get_num_threads(), run_on_aten_pool});
}

}  // namespace torch_ext
