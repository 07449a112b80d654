// Several float32 convolutions in one call. Files of format version 1 hold these; today a plan finds both by itself.
#include "bindings/float_call.h"

namespace torch_ext {
namespace {

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

// The second convolution reads the first's result.
Tensor fused_conv2d_pair(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, at::IntArrayRef stride,
                         at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups, std::string_view activation,
                         double low, double high, const Tensor& second_weight, const OptionalTensor& second_bias,
                         at::IntArrayRef second_stride, at::IntArrayRef second_padding, at::IntArrayRef second_dilation,
                         int64_t second_groups, std::string_view second_activation, double second_low,
                         double second_high) {
  const Checks checks("fused_conv2d_pair", input);
  FloatCall first{checks, input, weight, bias, true, std::nullopt, checks.activation(activation, low, high)};
  // Its input stands in for the first's result, which has the same dtype and device.
  const FloatCall second{checks,
                         input,
                         second_weight,
                         second_bias,
                         true,
                         std::nullopt,
                         checks.activation(second_activation, second_low, second_high)};
  first.check_images({at::kFloat});
  second.check_images({at::kFloat});
  const ConvOptions options{stride, padding, dilation, groups};
  const ConvGeometry between(checks, input.sym_sizes(), weight.sym_sizes(), options);
  first.check_terms(weight.sym_size(0));
  const ConvGeometry geometry(checks, between.output_sizes(), second_weight.sym_sizes(),
                              {second_stride, second_padding, second_dilation, second_groups});
  Tensor output = second.new_result(geometry.output_sizes(), second_weight.sym_size(0), kChannelsLast);
  if (!has_work(output)) return output;

  const Context context = aten_context();
  const auto head = first.prepare<float>(between.shape(), {layout_of(input), layout_of(weight), {}}, nullptr);
  auto tail = second.prepare(geometry.shape(), {{}, layout_of(second_weight), layout_of(output)},
                             output.mutable_data_ptr<float>());
  if (const Prepared both = prepare_conv_chain(context, head.problem, tail.problem, nullptr)) {
    tail.problem.input = head.problem.input;
    convolve(context, *both, tail.problem);
    return output;
  }
  const Tensor image = first.convolve(options, kChannelsLast);
  tail.problem.input = {image.const_data_ptr<float>(), layout_of(image)};
  convolve(context, *prepare_float_conv<float>(context, tail.problem), tail.problem);
  return output;
}

// Joins the results along their channels. `windows` holds, for each convolution in turn, its two strides,
// four paddings, two dilations and groups.
Tensor fused_conv2d_concat(at::TensorList inputs, at::TensorList weights, at::TensorList biases,
                           at::IntArrayRef windows, std::string_view activation, double low, double high) {
  constexpr size_t kWindowValues = 9;
  const size_t count = inputs.size();
  TORCH_CHECK(count > 0 && weights.size() == count && biases.size() == count && windows.size() == kWindowValues * count,
              "fused_conv2d_concat: give at least one input, and for each a weight, a bias and 9 values in windows");
  const Checks checks("fused_conv2d_concat", inputs[0]);
  const Activation applied = checks.activation(activation, low, high);
  const std::vector<OptionalTensor> terms(biases.begin(), biases.end());
  const auto call = [&](size_t i) {
    return FloatCall{checks, inputs[i], weights[i], terms[i], true, std::nullopt, applied};
  };
  std::vector<ConvGeometry> geometries;
  c10::SymInt channels = 0;
  for (size_t i = 0; i < count; ++i) {
    call(i).check_images({at::kFloat});
    const at::IntArrayRef window = windows.slice(i * kWindowValues, kWindowValues);
    geometries.emplace_back(checks, inputs[i].sym_sizes(), weights[i].sym_sizes(),
                            ConvOptions{window.slice(0, 2), window.slice(2, 4), window.slice(6, 2), window[8]});
    call(i).check_terms(weights[i].sym_size(0));
    const c10::SymIntArrayRef first = geometries[0].output_sizes();
    const c10::SymIntArrayRef sizes = geometries[i].output_sizes();
    for (const int dim : {0, 2, 3}) {
      TORCH_EXT_CHECK_SIZE(sizes[dim].sym_eq(first[dim]), checks.op, ": results of sizes ", first, " and ", sizes,
                           " cannot be joined; they may differ only in their channels");
    }
    channels += sizes[1];
  }
  const c10::SymIntArrayRef sizes = geometries[0].output_sizes();
  Tensor output = new_output(checks.op, inputs[0], {sizes[0], channels, sizes[2], sizes[3]}, at::kFloat, kChannelsLast);
  if (!has_work(output)) return output;
  float* next = output.mutable_data_ptr<float>();
  for (size_t i = 0; i < count; next += weights[i++].size(0)) {
    if (weights[i].size(0) == 0) continue;
    call(i).run<float>(prepare_float_conv<float>, geometries[i].shape(),
                       {layout_of(inputs[i]), layout_of(weights[i]), layout_of(output)}, next);
  }
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_operator<fused_conv2d_pair>(
      library,
      "fused_conv2d_pair(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
      "int groups, str activation, float low, float high, Tensor second_weight, Tensor? second_bias, "
      "int[] second_stride, int[] second_padding, int[] second_dilation, int second_groups, "
      "str second_activation='none', float second_low=0., float second_high=0.) -> Tensor");
  define_operator<fused_conv2d_concat>(library,
                                       "fused_conv2d_concat(Tensor[] inputs, Tensor[] weights, Tensor[] biases, "
                                       "int[] windows, str activation='none', float low=0., float high=0.) -> Tensor");
}

}  // namespace torch_ext
