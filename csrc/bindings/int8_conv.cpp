// conv_int8, zero_point_compensation and qconv, whose scales and zero points are tensors.
#include <bit>
#include <cfloat>
#include <span>

#include "bindings/int8_call.h"
#include "ops/conv/conv.h"

namespace torch_ext {
namespace {

// One element, or one for each of `channels`.
void check_per_channel(const Checks& checks, const char* name, const Tensor& values, const c10::SymInt& channels,
                       bool integers) {
  if (integers) {
    checks.dtype(name, values, {at::kByte, at::kChar, at::kShort, at::kInt, at::kLong});
  } else {
    checks.dtype(name, values, {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16});
  }
  const c10::SymInt count = values.sym_numel();
  TORCH_CHECK(count == 1 || (values.dim() == 1 && count == channels), checks.op, ": ", name, " must hold one element",
              channels == 1 ? "" : c10::str(", or one for each of ", channels, " channels"), ", got size ",
              values.sym_sizes());
}

// The values of such a tensor, one for each channel. `refuse` gets the first that is not `valid`.
// This runs in every call, so the loop has no branch, and vectorises.
template <class Stored, class T>
std::vector<T> expanded(const Tensor& values, int64_t channels, const auto& valid, const auto& refuse) {
  const Tensor dense = values.contiguous();
  const std::span<const Stored> given_values(dense.const_data_ptr<Stored>(), dense.numel());
  int invalid = 0;
  for (const Stored value : given_values) invalid |= valid(value) ? 0 : 1;
  if (invalid != 0) refuse(*std::find_if_not(given_values.begin(), given_values.end(), valid));
  if (given_values.size() == 1) return std::vector<T>(channels, static_cast<T>(given_values[0]));
  return {given_values.begin(), given_values.end()};
}

// Tensor::to would go through the dispatcher even to do nothing.
Tensor as_dtype(const Tensor& values, at::ScalarType dtype) {
  return values.scalar_type() == dtype ? values : values.to(dtype);
}

Range range_of(at::ScalarType dtype) { return dtype == at::kByte ? Range{0, 256} : Range{-128, 128}; }

std::vector<int32_t> zero_points(const char* op, const char* name, const OptionalTensor& values, int64_t channels,
                                 Range range) {
  if (!given(values)) return std::vector<int32_t>(channels, 0);
  const auto valid = [range](int64_t value) { return value >= range.begin && value < range.end; };
  const auto refuse = [&](int64_t value) {
    TORCH_CHECK(false, op, ": ", name, " must lie in its tensor's range, [", range.begin, ", ", range.end - 1,
                "], got ", value);
  };
  if (values->scalar_type() == at::kInt) return expanded<int32_t, int32_t>(*values, channels, valid, refuse);
  return expanded<int64_t, int32_t>(as_dtype(*values, at::kLong), channels, valid, refuse);
}

std::vector<float> scales(const char* op, const char* name, const Tensor& values, int64_t channels) {
  const auto valid = [](float value) { return std::bit_cast<uint32_t>(value) - 1 < std::bit_cast<uint32_t>(FLT_MAX); };
  return expanded<float, float>(as_dtype(values, at::kFloat), channels, valid, [&](float value) {
    TORCH_CHECK(false, op, ": ", name, " must be positive and finite in float32, got ", value);
  });
}

void check_weight(const Checks& checks, const Tensor& weight, const Tensor& input_zero_point,
                  const OptionalTensor& weight_zero_point, const c10::SymInt& in_channels) {
  checks.dtype("weight", weight, {at::kByte, at::kChar});
  check_per_channel(checks, "input_zero_point", input_zero_point, in_channels, true);
  if (given(weight_zero_point))
    check_per_channel(checks, "weight_zero_point", *weight_zero_point, weight.sym_size(0), true);
}

ConvGeometry checked_geometry(const Checks& checks, const Tensor& input, const Tensor& weight,
                              const Tensor& input_zero_point, const OptionalTensor& weight_zero_point,
                              const ConvOptions& options) {
  checks.dtype("input", input, {at::kByte, at::kChar});
  TORCH_CHECK(input.dim() >= 3 && input.dim() <= 5, checks.op,
              ": input must have a batch, a channel and 1 to 3 spatial dimensions, got size ", input.sym_sizes());
  checks.rank("weight", weight, input.dim(), "like input");
  check_weight(checks, weight, input_zero_point, weight_zero_point, input.sym_size(1));
  return {checks, input.sym_sizes(), weight.sym_sizes(), options};
}

Int8Call call_of(const char* op, const Tensor& input, const Tensor& weight, const Tensor& input_zero_point,
                 const OptionalTensor& weight_zero_point, bool keep_weights) {
  return {op,
          input,
          weight,
          zero_points(op, "input_zero_point", input_zero_point, input.size(1), range_of(input.scalar_type())),
          zero_points(op, "weight_zero_point", weight_zero_point, weight.size(0), range_of(weight.scalar_type())),
          keep_weights};
}

Tensor conv_int8(const Tensor& input, const Tensor& weight, const Tensor& input_zero_point,
                 const OptionalTensor& weight_zero_point, at::IntArrayRef stride, at::IntArrayRef padding,
                 at::IntArrayRef dilation, int64_t groups) {
  const Checks checks("conv_int8", input);
  const ConvGeometry geometry =
      checked_geometry(checks, input, weight, input_zero_point, weight_zero_point, {stride, padding, dilation, groups});
  Tensor output = new_output(checks.op, input, geometry.output_sizes(), at::kInt, conv_output_format(input, weight));
  if (!has_work(output)) return output;
  call_of(checks.op, input, weight, input_zero_point, weight_zero_point, false)
      .run(geometry.shape(), {.output = output.data_ptr(), .activation = {}},
           {layout_of(input), layout_of(weight), layout_of(output)});
  return output;
}

Tensor compensation(const Tensor& weight, const Tensor& input_zero_point, at::IntArrayRef input_size,
                    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                    const OptionalTensor& weight_zero_point, bool padding_only) {
  const Checks checks("zero_point_compensation", weight);
  const char* op = checks.op;
  TORCH_CHECK(weight.dim() >= 3 && weight.dim() <= 5, op, ": weight must have 1 to 3 spatial dimensions, got size ",
              weight.sym_sizes());
  TORCH_CHECK(static_cast<int64_t>(input_size.size()) == weight.dim() - 2 &&
                  *std::min_element(input_size.begin(), input_size.end()) >= 0,
              op, ": input_size must hold the ", weight.dim() - 2, " spatial sizes only, none negative, got ",
              input_size);
  SymSizes input{1, weight.sym_size(1) * bounded(groups, 1, kLargestWindowValue)};
  input.append(input_size.begin(), input_size.end());
  const ConvGeometry geometry(checks, input, weight.sym_sizes(), {stride, padding, dilation, groups});
  check_weight(checks, weight, input_zero_point, weight_zero_point, input[1]);
  Tensor output = new_output(op, weight, geometry.output_sizes().slice(1), at::kInt);
  if (!has_work(output)) return output;
  const ConvShape shape = geometry.shape();
  // The input's dtype is not known here, so either range will do.
  const auto inputs =
      zero_points(op, "input_zero_point", input_zero_point, shape.in_channels, {INT8_MIN, UINT8_MAX + 1});
  const auto weights =
      zero_points(op, "weight_zero_point", weight_zero_point, shape.out_channels, range_of(weight.scalar_type()));
  as_operator(op, [&] {
    zero_point_compensation(
        aten_context(), shape,
        {weight.const_data_ptr(), layout_of(weight), weight.scalar_type() == at::kChar, weights.data()}, inputs.data(),
        padding_only, output.mutable_data_ptr<int32_t>());
  });
  return output;
}

at::ScalarType checked_output_dtype(const Checks& checks, const Tensor& input, const OptionalTensor& scale,
                                    const OptionalTensor& zero_point, std::optional<at::ScalarType> dtype) {
  if (!given(scale)) {
    TORCH_CHECK(!given(zero_point) && dtype.value_or(at::kFloat) == at::kFloat, checks.op,
                ": without output_scale the result is float32; give output_scale too, or drop output_zero_point and "
                "output_dtype");
    return at::kFloat;
  }
  check_per_channel(checks, "output_scale", *scale, 1, false);
  if (given(zero_point)) check_per_channel(checks, "output_zero_point", *zero_point, 1, true);
  const at::ScalarType result = dtype.value_or(input.scalar_type());
  TORCH_CHECK(result == at::kByte || result == at::kChar, checks.op,
              ": with output_scale, output_dtype must be uint8 or int8, got ", result);
  return result;
}

template <bool KeepWeights>
Tensor qconv(const Tensor& input, const Tensor& input_scale, const Tensor& input_zero_point, const Tensor& weight,
             const Tensor& weight_scale, const OptionalTensor& weight_zero_point, const OptionalTensor& bias,
             const OptionalTensor& output_scale, const OptionalTensor& output_zero_point, at::IntArrayRef stride,
             at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
             std::optional<at::ScalarType> output_dtype) {
  const Checks checks("qconv", input);
  const char* op = checks.op;
  const ConvGeometry geometry =
      checked_geometry(checks, input, weight, input_zero_point, weight_zero_point, {stride, padding, dilation, groups});
  check_per_channel(checks, "input_scale", input_scale, 1, false);
  check_per_channel(checks, "weight_scale", weight_scale, weight.sym_size(0), false);
  if (given(bias)) {
    checks.dtype("bias", *bias, {at::kFloat, at::kDouble, at::kInt});
    checks.sizes("bias", *bias, {weight.sym_size(0)});
  }
  const at::ScalarType dtype = checked_output_dtype(checks, input, output_scale, output_zero_point, output_dtype);
  Tensor output = new_output(op, input, geometry.output_sizes(), dtype, conv_output_format(input, weight));
  if (!has_work(output)) return output;

  const int64_t channels = weight.size(0);
  const bool joins_sum = given(bias) && bias->scalar_type() == at::kInt;
  const Tensor offset = joins_sum ? bias->contiguous() : Tensor();
  const float sx = scales(op, "input_scale", input_scale, 1)[0];
  const float sy = given(output_scale) ? scales(op, "output_scale", *output_scale, 1)[0] : 1;
  std::vector<float> multipliers = scales(op, "weight_scale", weight_scale, channels);
  for (float& multiplier : multipliers) multiplier = sx * multiplier / sy;
  std::vector<float> biases(channels, 0);
  if (given(bias) && !joins_sum) {
    const Tensor real = as_dtype(*bias, at::kFloat).contiguous();
    const float* first = real.const_data_ptr<float>();
    std::transform(first, first + channels, biases.begin(), [sy](float value) { return value / sy; });
  }
  QuantEpilogue epilogue{.output = output.data_ptr(),
                         .type = QuantOutput::float32,
                         .offset = joins_sum ? offset.const_data_ptr<int32_t>() : nullptr,
                         .scale = multipliers.data(),
                         .bias = biases.data(),
                         .activation = {}};
  if (given(output_scale)) {
    const Range range = range_of(dtype);
    epilogue.type = QuantOutput::bytes;
    epilogue.zero_point = zero_points(op, "output_zero_point", output_zero_point, 1, range)[0];
    epilogue.low = static_cast<float>(range.begin - epilogue.zero_point);
    epilogue.high = static_cast<float>(range.end - 1 - epilogue.zero_point);
  }
  call_of(op, input, weight, input_zero_point, weight_zero_point, KeepWeights)
      .run(geometry.shape(), epilogue, {layout_of(input), layout_of(weight), layout_of(output)});
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string window = "int[1] stride=1, int[1] padding=0, int[1] dilation=1, int groups=1";
  const std::string qconv_arguments =
      "(Tensor input, Tensor input_scale, Tensor input_zero_point, Tensor weight, Tensor weight_scale, "
      "Tensor? weight_zero_point=None, Tensor? bias=None, Tensor? output_scale=None, Tensor? output_zero_point=None, " +
      window + ", *, ScalarType? output_dtype=None) -> Tensor";
  define_operator<conv_int8>(
      library,
      "conv_int8(Tensor input, Tensor weight, Tensor input_zero_point, Tensor? weight_zero_point=None, " + window +
          ") -> Tensor",
      Autocast::untouched);
  define_operator<compensation>(library,
                                "zero_point_compensation(Tensor weight, Tensor input_zero_point, int[] input_size, " +
                                    window + ", *, Tensor? weight_zero_point=None, bool padding_only=False) -> Tensor",
                                Autocast::untouched);
  define_operator<qconv<false>>(library, "qconv" + qconv_arguments, Autocast::untouched);
  define_operator<qconv<true>>(library, "packed_qconv" + qconv_arguments, Autocast::untouched);
}

}  // namespace torch_ext
