#include "ops/elementwise/interleave.h"

namespace torch_ext {

void interleave_channels(const Context& context, InterleavedInput even, InterleavedInput odd, int64_t pixels,
                         int64_t channels, float* output) {
  context.threads.worth(static_cast<double>(pixels * channels)).split(pixels, [&](Range range) {
    for (int64_t pixel = range.begin; pixel < range.end; ++pixel) {
      const float* a = even.data + pixel * even.pixel_stride;
      const float* b = odd.data + pixel * odd.pixel_stride;
      float* to = output + 2 * pixel * channels;
      for (int64_t c = 0; c < channels; ++c) {  // bound by the cache, so the compiler's own vectors will do
        to[2 * c] = a[c];
        to[2 * c + 1] = b[c];
      }
    }
  });
}

}  // namespace torch_ext
