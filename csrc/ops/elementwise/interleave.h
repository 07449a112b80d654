#pragma once

#include "ops/layer.h"

namespace torch_ext {

// Takes the channels of two channels-last inputs in turn: a concatenation and a channel shuffle in one pass.
struct Interleaving {
  int64_t pixels = 0;
  int64_t channels = 0;                                        // of each input
  int64_t even_stride = 0, odd_stride = 0, output_stride = 0;  // from one pixel to the next
  bool bytes = false;                                          // or else floats
};

Prepared prepare_interleave(const Context& context, const Interleaving& problem);

}  // namespace torch_ext
