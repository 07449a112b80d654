#include <algorithm>

#include "ops/conv/conv.h"

namespace torch_ext {
namespace {

// One of each for every channel.
struct Terms {
  std::vector<float> scale, bias;
  std::vector<uint8_t> padding_pixel;
  std::vector<int32_t> weight_zero_points;
};

std::vector<float> scaled(const float* values, int64_t count, float factor) {
  std::vector<float> result(count);
  std::transform(values, values + count, result.begin(), [factor](float value) { return value * factor; });
  return result;
}

}  // namespace

Prepared prepare_quantized_conv(const Context& context, const QuantizedConv& layer) {
  auto [epilogue, factor] = requantization(layer.output_range, layer.residual_range, layer.activation);
  const int64_t channels = layer.shape.out_channels;
  const auto terms = std::make_shared<const Terms>(Terms{
      scaled(layer.weight_scale, channels, layer.input_range.scale * factor), scaled(layer.bias, channels, factor),
      std::vector<uint8_t>(layer.shape.in_channels, layer.input_range.zero_point), std::vector<int32_t>(channels, 0)});
  epilogue.scale = terms->scale.data();
  epilogue.bias = terms->bias.data();
  Filter filter = layer.filter;
  filter.is_signed = true;
  filter.zero_points = terms->weight_zero_points.data();
  Prepared prepared = prepare_int8_conv(
      context, {layer.shape, {nullptr, layer.input, terms->padding_pixel.data()}, filter, epilogue, layer.output});
  prepared->keep_alive(terms);
  return prepared;
}

}  // namespace torch_ext
