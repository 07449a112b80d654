// The layers of a quantized model. Activations are uint8, each with a range: its scale and zero point.
#include "bindings/conv_geometry.h"
#include "bindings/weight_cache.h"
#include "ops/conv/conv.h"

namespace torch_ext {
namespace {

// output = activation(sum * input scale * weight_scale + bias + residual), quantized if it has a range.
struct QuantizedLayer {
  const Checks& checks;
  const Tensor& weight;
  const Tensor& weight_scale;
  const Tensor& bias;
  Quantization input_range;
  std::optional<Quantization> output_range;
  Activation activation;

  QuantizedLayer(const Checks& checks, const Tensor& input_range, const Tensor& weight, const Tensor& weight_scale,
                 const Tensor& bias, const OptionalTensor& output_range, Activation activation)
      : checks(checks),
        weight(weight),
        weight_scale(weight_scale),
        bias(bias),
        input_range(checks.range("input_range", input_range)),
        output_range(checks.range("output_range", output_range)),
        activation(activation) {}

  Tensor new_result(const Tensor& input, c10::SymIntArrayRef sizes, at::MemoryFormat format) const {
    checks.dtype("input", input, {at::kByte});
    checks.dtype("weight", weight, {at::kChar});
    checks.dtype("weight_scale", weight_scale, {at::kFloat});
    checks.dtype("bias", bias, {at::kFloat});
    checks.sizes("weight_scale", weight_scale, {weight.sym_size(0)});
    checks.sizes("bias", bias, {weight.sym_size(0)});
    return new_output(checks.op, input, sizes, output_range ? at::kByte : at::kFloat, format);
  }

  void run(const Tensor& input, const ConvShape& shape, const ConvLayouts& layouts, const Tensor& output,
           const void* residual = nullptr, std::optional<Quantization> residual_range = std::nullopt) const {
    const Tensor scales = weight_scale.contiguous();
    const Tensor biases = bias.contiguous();
    const auto kept = packings_of(weight, quantized_use(input_range));
    const Context context = aten_context();
    const Prepared layer = as_operator(checks.op, [&] {
      return prepare_quantized_conv(context,
                                    {shape,
                                     layouts.input,
                                     layouts.output,
                                     {.data = weight.const_data_ptr(), .layout = layouts.weight, .kept = kept.get()},
                                     scales.const_data_ptr<float>(),
                                     biases.const_data_ptr<float>(),
                                     input_range,
                                     residual_range,
                                     output_range,
                                     activation});
    });
    const void* bytes = input.const_data_ptr();
    latest_algorithm() = layer->algorithm;
    run_layer(context, *layer, {&bytes, residual, nullptr, output.data_ptr()});
  }
};

Tensor quantized_conv2d(const Tensor& input, const Tensor& input_range, const Tensor& weight,
                        const Tensor& weight_scale, const Tensor& bias, at::IntArrayRef stride, at::IntArrayRef padding,
                        at::IntArrayRef dilation, int64_t groups, const OptionalTensor& output_range,
                        std::string_view activation, double low, double high, const OptionalTensor& residual,
                        const OptionalTensor& residual_range) {
  const Checks checks("quantized_conv2d", input);
  checks.rank("input", input, 4, "(batch, channels, height, width)");
  checks.rank("weight", weight, 4, "(out_channels, in_channels / groups, height, width)");
  const QuantizedLayer layer(checks, input_range, weight, weight_scale, bias, output_range,
                             checks.activation(activation, low, high));
  const ConvGeometry geometry(checks, input.sym_sizes(), weight.sym_sizes(), {stride, padding, dilation, groups});
  TORCH_CHECK(given(residual) == given(residual_range), checks.op, ": give residual and residual_range together");
  if (given(residual)) {
    checks.dtype("residual", *residual, {at::kByte});
    checks.sizes("residual", *residual, geometry.output_sizes());
  }
  Tensor output = layer.new_result(input, geometry.output_sizes(), at::MemoryFormat::ChannelsLast);
  if (!has_work(output)) return output;
  const Tensor added = given(residual) ? channels_last(checks.op, *residual) : Tensor();
  layer.run(input, geometry.shape(), {layout_of(input), layout_of(weight), layout_of(output)}, output,
            given(residual) ? added.const_data_ptr() : nullptr, checks.range("residual_range", residual_range));
  return output;
}

Tensor quantized_linear(const Tensor& input, const Tensor& input_range, const Tensor& weight,
                        const Tensor& weight_scale, const Tensor& bias, const OptionalTensor& output_range,
                        std::string_view activation, double low, double high) {
  const Checks checks("quantized_linear", input);
  const QuantizedLayer layer(checks, input_range, weight, weight_scale, bias, output_range,
                             checks.activation(activation, low, high));
  Tensor output = layer.new_result(input, linear_output_sizes(checks, input, weight), at::MemoryFormat::Contiguous);
  if (!has_work(output)) return output;
  const LinearGeometry linear = linear_geometry(weight, output);
  layer.run(input.contiguous(), linear.shape, linear.layouts, output);
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string operands = "(Tensor input, Tensor input_range, Tensor weight, Tensor weight_scale, Tensor bias, ";
  const std::string window = "int[] stride, int[] padding, int[] dilation, int groups, ";
  const std::string result = "Tensor? output_range, str activation='none', float low=0., float high=0.";
  const std::string residual = ", Tensor? residual=None, Tensor? residual_range=None";
  define_operator<quantized_conv2d>(library, "quantized_conv2d" + operands + window + result + residual + ") -> Tensor",
                                    Autocast::untouched);
  define_operator<quantized_linear>(library, "quantized_linear" + operands + result + ") -> Tensor",
                                    Autocast::untouched);
}

}  // namespace torch_ext
