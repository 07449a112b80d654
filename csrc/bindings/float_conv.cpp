#include "bindings/float_call.h"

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
  if (call.activation.kind >= ActivationKind::sigmoid) checks.dtype("input", input, {at::kFloat});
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

Tensor fused_conv_transpose2d(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                              at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef output_padding,
                              std::string_view activation, double low, double high) {
  const Checks checks("fused_conv_transpose2d", input);
  const FloatCall call{checks, input, weight, bias, true, std::nullopt, checks.activation(activation, low, high)};
  call.check_images({at::kFloat});
  TORCH_EXT_CHECK_SIZE(input.sym_size(1).sym_eq(weight.sym_size(0)), checks.op, ": input has ", input.sym_size(1),
                       " channels, but weight takes ", weight.sym_size(0));
  const auto strides = checks.per_dimension("stride", stride, 2, 1);
  const auto paddings = checks.per_dimension("padding", padding, 2, 0);
  const auto extras = checks.per_dimension("output_padding", output_padding, 2, 0);
  SymSizes sizes{input.sym_size(0), weight.sym_size(1)};
  for (int dim = 0; dim < 2; ++dim) {
    const c10::SymInt taps = weight.sym_size(dim + 2);
    TORCH_CHECK(input.sym_size(dim + 2).maybe_as_int().value_or(0) <= kLargestWindowValue, checks.op,
                ": input of size ", input.sym_sizes(), " is too large");
    TORCH_EXT_CHECK_SIZE(taps.sym_ge(strides[dim]), checks.op, ": stride ", stride,
                         " must not exceed the kernel of weight, of size ", weight.sym_sizes());
    sizes.push_back((input.sym_size(dim + 2) - 1) * strides[dim] + taps + (extras[dim] - 2 * paddings[dim]));
    TORCH_EXT_CHECK_SIZE(sizes.back().sym_ge(1), checks.op, ": padding ", padding,
                         " leaves no output for input of size ", input.sym_sizes());
  }
  Tensor output = call.new_result(sizes, sizes[1], at::MemoryFormat::ChannelsLast);
  if (!has_work(output)) return output;
  ConvShape shape{{}, input.size(1), output.size(1)};
  shape.axes[kBatch] = {input.size(0), input.size(0)};
  for (int dim = 0; dim < 2; ++dim) {
    shape.axes[kHeight + dim] = {input.size(dim + 2), output.size(dim + 2), weight.size(dim + 2), strides[dim], 1,
                                 paddings[dim]};
  }
  const Layout filter{{weight.stride(1), 0, weight.stride(2), weight.stride(3)}, weight.stride(0)};
  call.run<float>(prepare_transposed_conv, shape, {layout_of(input), filter, layout_of(output)},
                  output.mutable_data_ptr<float>(), transposed_use(strides[0], strides[1]));
  return output;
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
