// Runs the convolution's epilogue on channels-last tensors, joined along their channels. That one pass is
// concatenation, batch norm, a squeeze-and-excite product, an add, an activation, or a change of quantization.
#pragma once

#include <optional>
#include <vector>

#include "ops/layer.h"

namespace torch_ext {

// Bytes stand for (byte - zero_point) * scale.
struct Quantization {
  float scale = 1;
  int32_t zero_point = 0;
  int32_t lowest = 0, highest = UINT8_MAX;  // of the bytes that a result may take
  bool operator==(const Quantization&) const = default;
};

// From two floats, or all four. Throws std::invalid_argument unless they can be those.
Quantization checked_quantization(const char* name, const float* values, int64_t count);

struct ElementwiseInput {
  int64_t channels = 0;
  int64_t stride = 0;                                       // from one pixel to the next
  std::optional<Quantization> quantization = std::nullopt;  // none for float32
};

// output = activation(joined inputs * scale + shift + residual). A call's gate takes the place of `scale`.
// The residual lies like the output. It is bytes if anything is quantized, and floats otherwise.
struct Elementwise {
  std::vector<ElementwiseInput> inputs;
  int64_t images = 0;
  int64_t pixels = 0;  // in each image
  const float* scale = nullptr;
  bool gated = false;
  const float* shift = nullptr;
  std::optional<Quantization> residual_quantization = std::nullopt;
  Activation activation;
  int64_t output_stride = 0;
  std::optional<Quantization> output_quantization = std::nullopt;
  const float* slopes = nullptr;  // PReLU's
};

// The epilogue that takes real values to an output. The caller multiplies its scale and bias by `factor`.
struct Requantization {
  QuantEpilogue epilogue;
  float factor = 1;
};
Requantization requantization(std::optional<Quantization> output, std::optional<Quantization> residual,
                              const Activation& activation);

class Pass {
 public:
  Pass(const Context& context, Elementwise problem);

  int64_t channels() const { return channels_; }

  // `pixels` are counted through all images. The output begins at pixel `first_stored`.
  void run(const Buffers& buffers, Range pixels, int64_t first_stored = 0) const;

 private:
  void run_image(const Buffers& buffers, int64_t image, Range pixels, int64_t first_stored) const;

  template <class Visit>
  void each_block(const Buffers& buffers, Range pixels, Visit visit) const;

  const Target* target_;
  Elementwise problem_;
  int64_t channels_ = 0;
  bool quantized_ = false;
  Requantization requantization_;
  std::vector<int32_t> offsets_;  // these are for each channel, if anything is quantized
  std::vector<float> scales_, shifts_;
};

Prepared prepare_elementwise(const Context& context, const Elementwise& problem);

}  // namespace torch_ext
