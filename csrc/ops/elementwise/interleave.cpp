#include "ops/elementwise/interleave.h"

namespace torch_ext {
namespace {

template <class T>
void interleave(const Interleaving problem, Range pixels, const Buffers& buffers) {
  for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
    const T* a = static_cast<const T*>(buffers.inputs[0]) + pixel * problem.even_stride;
    const T* b = static_cast<const T*>(buffers.inputs[1]) + pixel * problem.odd_stride;
    T* __restrict to = static_cast<T*>(buffers.output) + pixel * problem.output_stride;
    for (int64_t c = 0; c < problem.channels; ++c) {  // bound by the cache, so the compiler's own vectors will do
      to[2 * c] = a[c];
      to[2 * c + 1] = b[c];
    }
  }
}

}  // namespace

Prepared prepare_interleave(const Context& context, const Interleaving& problem) {
  const auto work = static_cast<double>(problem.pixels * problem.channels);
  return split_layer(context, "interleave", problem.pixels, work, [problem](Range pixels, const Buffers& buffers) {
    (problem.bytes ? interleave<uint8_t> : interleave<float>)(problem, pixels, buffers);
  });
}

}  // namespace torch_ext
