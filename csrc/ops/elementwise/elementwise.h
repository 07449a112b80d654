// Runs the convolution's epilogue on channels-last tensors, joined along their channels. That one pass is
// concatenation, batch norm, a squeeze-and-excite product, an add, an activation, or a change of quantization.
#pragma once

#include <optional>
#include <span>

#include "ops/context.h"

namespace torch_ext {

// Bytes stand for (byte - zero_point) * scale.
struct Quantization {
  float scale = 1;
  int32_t zero_point = 0;
};

struct Operand {
  const void* data = nullptr;
  int64_t channels = 0;
  std::optional<Quantization> quantization = std::nullopt;  // none for float32
};

// output = activation(joined inputs * scale + shift + residual)
struct Elementwise {
  std::span<const Operand> inputs;
  int64_t images = 0;
  int64_t pixels = 0;  // in each image
  const float* scale = nullptr;
  bool scale_per_image = false;
  const float* shift = nullptr;
  Operand residual;
  Activation activation;
  void* output = nullptr;
  std::optional<Quantization> output_quantization = std::nullopt;
};

// Takes a residual of bytes if anything is quantized, and of floats otherwise.
void elementwise(const Context& context, const Elementwise& problem);

// The epilogue that takes real values to `output`. The caller multiplies its scale and bias by `factor`.
struct Requantization {
  QuantEpilogue epilogue;
  float factor = 1;
};
Requantization requantization(void* output, std::optional<Quantization> quantization, const Operand& residual,
                              const Activation& activation);

}  // namespace torch_ext
