#pragma once

#include "ops/layer.h"

namespace torch_ext {

// Float32 convolutions that each make some of one layer's outputs. They take turns, so that a thread's share of the
// tasks holds some of each, and reads one part of the input.
class Parts final : public Layer {
 public:
  void add(Prepared layer, int64_t first_input, int64_t first_output) {
    most_tasks_ = larger(most_tasks_, layer->tasks);
    threads = larger(threads, layer->threads);
    algorithm = layer->algorithm;
    int16 |= layer->int16;
    parts_.push_back({std::move(layer), first_input, first_output});
    tasks = most_tasks_ * std::ssize(parts_);
  }

  void run(int64_t task, const Buffers& buffers) const override {
    const auto& [layer, first_input, first_output] = parts_[task % std::ssize(parts_)];
    const void* input = static_cast<const float*>(buffers.inputs[0]) + first_input;
    const auto* residual = static_cast<const float*>(buffers.residual);
    const Range own = even_part(layer->tasks, most_tasks_, task / std::ssize(parts_));
    if (own.size() == 0) return;
    layer->run(own.begin, {.inputs = &input,
                           .residual = residual != nullptr ? residual + first_output : nullptr,
                           .output = static_cast<float*>(buffers.output) + first_output});
  }

 private:
  struct Part {
    Prepared layer;
    int64_t first_input, first_output;
  };

  std::vector<Part> parts_;
  int64_t most_tasks_ = 1;
};

}  // namespace torch_ext
