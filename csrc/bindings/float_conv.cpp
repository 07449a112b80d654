#include "bindings/float_call.h"
#include "ops/copy.h"
#include "ops/matmul/matmul.h"

namespace torch_ext {
namespace {

template <bool KeepWeights>
Tensor conv2d(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, at::IntArrayRef stride,
              at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  const Checks checks("conv2d", input);
  FloatCall call{checks, input, weight, bias, KeepWeights};
  call.check_images({at::kFloat, at::kDouble});
  if (!KeepWeights) checks.per_dimension("padding", padding, 2, 0);
  return call.convolve({stride, padding, dilation, groups}, conv_output_format(input, weight));
}

Tensor fused_conv2d(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& residual, at::IntArrayRef stride, at::IntArrayRef padding,
                    at::IntArrayRef dilation, int64_t groups, std::string_view activation, double low, double high) {
  const Checks checks("fused_conv2d", input);
  FloatCall call{checks, input, weight, bias, true, residual, checks.activation(activation, low, high)};
  call.check_images({at::kFloat, at::kDouble});
  if (is_smooth(call.activation.kind)) checks.dtype("input", input, {at::kFloat});
  return call.convolve({stride, padding, dilation, groups}, at::MemoryFormat::ChannelsLast);
}

Tensor fused_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& residual, std::string_view activation, double low, double high) {
  const Checks checks("fused_linear", input);
  checks.dtype("input", input, {at::kFloat});
  const SymSizes sizes = linear_output_sizes(checks, input, weight);
  Tensor output = FloatCall{checks, input, weight, bias, true, residual}.new_result(sizes, sizes.back(),
                                                                                    at::MemoryFormat::Contiguous);
  const Activation applied = checks.activation(activation, low, high);
  if (!has_work(output)) return output;
  const Tensor rows = input.contiguous();
  const FloatCall call{checks, rows, weight, bias, true, given(residual) ? residual->contiguous() : Tensor(), applied};
  const LinearGeometry linear = linear_geometry(weight, output);
  call.run<float>(prepare_float_conv<float>, linear.shape, linear.layouts, output.mutable_data_ptr<float>());
  return output;
}

Tensor conv3d(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, at::IntArrayRef stride,
              at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  const Checks checks("conv3d", input);
  FloatCall call{checks, input, weight, bias, false};
  call.check_dimensions(3);
  return call.convolve({stride, padding, dilation, groups}, conv_output_format(input, weight));
}

Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  constexpr int64_t kFewRows = 4;  // that had better read the weight where it lies than pack it
  const Checks checks("linear", input);
  checks.dtype("input", input, {at::kFloat});
  const SymSizes sizes = linear_output_sizes(checks, input, weight);
  Tensor output =
      FloatCall{checks, input, weight, bias, false}.new_result(sizes, sizes.back(), at::MemoryFormat::Contiguous);
  if (!has_work(output)) return output;
  const Tensor rows = input.contiguous();
  const auto [shape, layouts] = linear_geometry(weight, output);
  const Context context = aten_context();
  float* const result = output.mutable_data_ptr<float>();
  const int64_t count = shape.axes[kWidth].input;
  if (count > kFewRows || shape.in_channels == 0 || context.strict) {
    FloatCall{checks, rows, weight, bias, false}.run<float>(prepare_float_conv<float>, shape, layouts, result);
    return output;
  }
  if (given(bias))
    copy_matrix<float>(context, {bias->const_data_ptr<float>(), 0, bias->stride(0)}, {result, shape.out_channels, 1},
                       count, shape.out_channels);
  matmul<float>(context, {{rows.const_data_ptr<float>(), 0, shape.in_channels, 1},
                          {weight.const_data_ptr<float>(), 0, weight.stride(1), weight.stride(0)},
                          {result, 0, shape.out_channels, 1},
                          1,
                          count,
                          shape.in_channels,
                          shape.out_channels,
                          1,
                          given(bias) ? 1.0F : 0.0F});
  return output;
}

Tensor transposed(const FloatCall& call, const ConvOptions& options, at::IntArrayRef output_padding,
                  at::MemoryFormat format) {
  const Checks& checks = call.checks;
  const Tensor& input = call.input;
  const Tensor& weight = call.weight;
  const int64_t dims = input.dim() - 2;
  TORCH_EXT_CHECK_SIZE(input.sym_size(1).sym_eq(weight.sym_size(0)), checks.op, ": input has ", input.sym_size(1),
                       " channels, but weight takes ", weight.sym_size(0));
  const int64_t groups = checks.per_dimension("groups", options.groups, 1, 1)[0];
  TORCH_EXT_CHECK_SIZE((weight.sym_size(0) % groups).sym_eq(0), checks.op, ": groups (", groups, ") must divide the ",
                       weight.sym_size(0), " input channels");
  const auto strides = checks.per_dimension("stride", options.stride, dims, 1);
  const auto paddings = checks.per_dimension("padding", options.padding, dims, 0);
  const auto dilations = checks.per_dimension("dilation", options.dilation, dims, 1);
  const auto extras = checks.per_dimension("output_padding", output_padding, dims, 0);
  SymSizes sizes{input.sym_size(0), weight.sym_size(1) * groups};
  for (int64_t dim = 0; dim < dims; ++dim) {
    const c10::SymInt taps = weight.sym_size(dim + 2);
    TORCH_CHECK(larger(input.sym_size(dim + 2).maybe_as_int().value_or(0), taps.maybe_as_int().value_or(0)) <=
                    kLargestWindowValue,
                checks.op, ": input of size ", input.sym_sizes(), ", or its weight, is too large");
    TORCH_EXT_CHECK_SIZE(taps.sym_ge(1), checks.op, ": weight must have at least one tap in each dimension, got size ",
                         weight.sym_sizes());
    TORCH_CHECK(call.keep_weights || extras[dim] < larger(strides[dim], dilations[dim]), checks.op, ": output_padding ",
                output_padding, " must be smaller than the stride or the dilation");
    sizes.push_back((input.sym_size(dim + 2) - 1) * strides[dim] + (taps - 1) * dilations[dim] +
                    (1 + extras[dim] - 2 * paddings[dim]));
    TORCH_EXT_CHECK_SIZE(sizes.back().sym_ge(1), checks.op, ": padding ", options.padding,
                         " leaves no output for input of size ", input.sym_sizes());
  }
  Tensor output = call.new_result(sizes, sizes[1], format);
  if (!has_work(output)) return output;
  ConvShape shape{{}, input.size(1), output.size(1), groups};
  shape.axes[kBatch] = {input.size(0), input.size(0)};
  Layout filter{{weight.stride(1)}, weight.stride(0)};
  for (int64_t dim = 0; dim < dims; ++dim) {
    shape.axes[kAxes - dims + dim] = {input.size(dim + 2), output.size(dim + 2), weight.size(dim + 2),
                                      strides[dim],        dilations[dim],       paddings[dim]};
    filter.strides[kAxes - dims + dim] = weight.stride(dim + 2);
  }
  call.run<float>(prepare_transposed_conv, shape, {layout_of(input), filter, layout_of(output)},
                  output.mutable_data_ptr<float>(), transposed_use(shape));
  return output;
}

template <int Dims>
Tensor conv_transpose(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, at::IntArrayRef stride,
                      at::IntArrayRef padding, at::IntArrayRef output_padding, int64_t groups,
                      at::IntArrayRef dilation) {
  const Checks checks(Dims == 1 ? "conv_transpose1d" : Dims == 2 ? "conv_transpose2d" : "conv_transpose3d", input);
  const FloatCall call{checks, input, weight, bias, false};
  call.check_dimensions(Dims);
  return transposed(call, {stride, padding, dilation, groups}, output_padding, conv_output_format(input, weight));
}

Tensor fused_conv_transpose2d(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                              at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef output_padding,
                              std::string_view activation, double low, double high) {
  const Checks checks("fused_conv_transpose2d", input);
  const FloatCall call{checks, input, weight, bias, true, std::nullopt, checks.activation(activation, low, high)};
  call.check_images({at::kFloat});
  return transposed(call, {stride, padding, 1, 1}, output_padding, at::MemoryFormat::ChannelsLast);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string fused = "str activation='none', float low=0., float high=0.) -> Tensor";
  define_operator<conv2d<false>>(library,
                                 "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, "
                                 "int[2] padding=0, int[2] dilation=1, int groups=1) -> Tensor");
  define_operator<conv2d<true>>(library,
                                "packed_conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[1] stride=1, "
                                "int[1] padding=0, int[1] dilation=1, int groups=1) -> Tensor");
  const std::string operands = "(Tensor input, Tensor weight, Tensor? bias=None";
  const std::string window = ", int[1] stride=1, int[1] padding=0, ";
  const std::string transposed =
      operands + window + "int[1] output_padding=0, int groups=1, int[1] dilation=1) -> Tensor";
  define_operator<conv3d>(library, "conv3d" + operands + window + "int[1] dilation=1, int groups=1) -> Tensor");
  define_operator<conv_transpose<1>>(library, "conv_transpose1d" + transposed);
  define_operator<conv_transpose<2>>(library, "conv_transpose2d" + transposed);
  define_operator<conv_transpose<3>>(library, "conv_transpose3d" + transposed);
  define_operator<linear>(library, "linear" + operands + ") -> Tensor");
  define_operator<fused_conv2d>(library,
                                "fused_conv2d(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, "
                                "int[] stride, int[] padding, int[] dilation, int groups, " +
                                    fused);
  define_operator<fused_linear>(library,
                                "fused_linear(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, " + fused);
  define_operator<fused_conv_transpose2d>(library,
                                          "fused_conv_transpose2d(Tensor input, Tensor weight, Tensor? bias, "
                                          "int[] stride, int[] padding, int[] output_padding, " +
                                              fused);
}

}  // namespace torch_ext
