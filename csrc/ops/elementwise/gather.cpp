#include "ops/elementwise/gather.h"

#include <algorithm>

namespace torch_ext {

Prepared prepare_gather(const Context& context, const Gathering& problem) {
  const double work = static_cast<double>(problem.to * problem.channels) / 4;
  return split_layer(context, "gather", problem.to, work, [p = problem](Range pixels, const Buffers& buffers) {
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
      const int64_t place = static_cast<const int32_t*>(buffers.inputs[1])[pixel * p.place_stride];
      float* const to = static_cast<float*>(buffers.output) + pixel * p.output_stride;
      if (place >= 1 && place <= p.from) {
        std::copy_n(static_cast<const float*>(buffers.inputs[0]) + (place - 1) * p.input_stride, p.channels, to);
      } else {
        std::fill_n(to, p.channels, 0.0F);
      }
    }
  });
}

}  // namespace torch_ext
