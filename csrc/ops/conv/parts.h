#pragma once

#include "ops/layer.h"

namespace torch_ext {

// For a part that begins at a later output channel.
inline void skip_channels(FloatEpilogue<float>& epilogue, int64_t channels) {
  for (const float** terms : {&epilogue.scale, &epilogue.bias, &epilogue.slopes}) {
    if (*terms != nullptr) *terms += channels;
  }
}

// Convolutions that each make some of one layer's outputs. They take turns, so that a thread's share of the
// tasks holds some of each, and reads one part of the input.
class Parts final : public Layer {
 public:
  // Of one element. A residual has the input's type.
  explicit Parts(int64_t input_bytes = sizeof(float), int64_t output_bytes = sizeof(float))
      : input_bytes_(input_bytes), output_bytes_(output_bytes) {}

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
    const void* input = static_cast<const char*>(buffers.inputs[0]) + first_input * input_bytes_;
    const auto* residual = static_cast<const char*>(buffers.residual);
    const Range own = even_part(layer->tasks, most_tasks_, task / std::ssize(parts_));
    if (own.size() == 0) return;
    layer->run(own.begin, {.inputs = &input,
                           .residual = residual != nullptr ? residual + first_output * input_bytes_ : nullptr,
                           .output = static_cast<char*>(buffers.output) + first_output * output_bytes_});
  }

 private:
  struct Part {
    Prepared layer;
    int64_t first_input, first_output;
  };

  const int64_t input_bytes_, output_bytes_;
  std::vector<Part> parts_;
  int64_t most_tasks_ = 1;
};

}  // namespace torch_ext
