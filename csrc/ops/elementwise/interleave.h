#pragma once

#include "ops/context.h"

namespace torch_ext {

struct InterleavedInput {
  const float* data = nullptr;
  int64_t pixel_stride = 0;
};

// Takes the channels of two channels-last inputs in turn: a concatenation and a channel shuffle in one pass.
void interleave_channels(const Context& context, InterleavedInput even, InterleavedInput odd, int64_t pixels,
                         int64_t channels, float* output);

}  // namespace torch_ext
