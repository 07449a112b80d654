// The part of an LSTM or GRU layer that must go step by step. The input's part of the gates is a linear layer.
#pragma once

#include <vector>

#include "ops/context.h"
#include "ops/conv/problem.h"

namespace torch_ext {

struct SequenceStrides {
  int64_t step = 0, sample = 0;
};

struct Recurrence {
  struct Direction {
    const float* gates = nullptr;  // from the input
    Filter filter;
    const float* bias = nullptr;
    float* hidden = nullptr;  // [sample][size]: the first state, and then the last
    float* cell = nullptr;    // likewise; null in a GRU
    float* output = nullptr;
  };
  std::vector<Direction> directions;  // a second one runs backwards
  int64_t steps = 0, batch = 0, size = 0;
  SequenceStrides gates, output;
  bool int16 = false;  // its products may be rounded to that
};

void run_recurrence(const Context& context, const Recurrence& recurrence);

}  // namespace torch_ext
