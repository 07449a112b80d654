#include "bindings/checks.h"
#include "ops/elementwise/interleave.h"

namespace torch_ext {
namespace {

// The sizes of the inputs, joined along their channels.
SymSizes joined_sizes(const Checks& checks, at::TensorList inputs) {
  checks.rank("inputs[0]", inputs[0], 4, "(batch, channels, height, width)");
  SymSizes sizes(inputs[0].sym_sizes().begin(), inputs[0].sym_sizes().end());
  for (const Tensor& input : inputs.slice(1)) {
    checks.rank("each of inputs", input, 4, "(batch, channels, height, width)");
    checks.sizes("each of inputs", input, {sizes[0], input.sym_size(1), sizes[2], sizes[3]});
    sizes[1] += input.sym_size(1);
  }
  return sizes;
}

void check_terms(const Checks& checks, const SymSizes& sizes, const OptionalTensor& scale,
                 const OptionalTensor& shift) {
  if (given(scale)) {
    checks.dtype("scale", *scale, {at::kFloat});
    checks.sizes("scale", *scale, scale->dim() == 4 ? SymSizes{sizes[0], sizes[1], 1, 1} : SymSizes{sizes[1]});
  }
  if (given(shift)) {
    checks.dtype("shift", *shift, {at::kFloat});
    checks.sizes("shift", *shift, {sizes[1]});
  }
}

// `ranges` describe each uint8 tensor among the inputs and then the residual, in order.
Tensor fused_elementwise(at::TensorList inputs, const std::optional<c10::List<Tensor>>& given_ranges,
                         const OptionalTensor& scale, const OptionalTensor& shift, const OptionalTensor& residual,
                         std::string_view activation, double low, double high, const OptionalTensor& output_range) {
  TORCH_CHECK(!inputs.empty(), "fused_elementwise: inputs must hold at least one tensor");
  const Checks checks("fused_elementwise", inputs[0]);
  const char* op = checks.op;
  // Optional, because AOTInductor passes an empty list as None.
  const std::vector<Tensor> ranges = given_ranges ? given_ranges->vec() : std::vector<Tensor>{};
  // With nothing that tells channels apart, any rank will do, and the input keeps its layout.
  const bool flat = inputs.size() == 1 && !given(scale) && !given(shift) && !given(residual);
  const at::MemoryFormat format = flat ? inputs[0].suggest_memory_format() : at::MemoryFormat::ChannelsLast;
  const SymSizes sizes =
      flat ? SymSizes(inputs[0].sym_sizes().begin(), inputs[0].sym_sizes().end()) : joined_sizes(checks, inputs);
  check_terms(checks, sizes, scale, shift);
  size_t quantized = 0;
  for (const Tensor& input : inputs) {
    checks.dtype("each of inputs", input, {at::kFloat, at::kByte});
    quantized += input.scalar_type() == at::kByte ? 1 : 0;
  }
  if (given(residual)) {
    checks.dtype("residual", *residual, {ranges.empty() && !given(output_range) ? at::kFloat : at::kByte});
    checks.sizes("residual", *residual, sizes);
    quantized += residual->scalar_type() == at::kByte ? 1 : 0;
  }
  TORCH_CHECK(ranges.size() == quantized, op, ": ranges must hold ", quantized, " pairs, one for each uint8 tensor");
  Elementwise problem{.inputs = {}, .activation = checks.activation(activation, low, high)};
  problem.output_quantization = checks.range("output_range", output_range);
  Tensor output = new_output(op, inputs[0], sizes, given(output_range) ? at::kByte : at::kFloat, format);
  if (!has_work(output)) return output;

  c10::SmallVector<Tensor, 8> held;
  size_t described = 0;
  const auto range_of = [&](const Tensor& tensor) -> std::optional<Quantization> {
    if (tensor.scalar_type() != at::kByte) return std::nullopt;
    return checks.range("each of ranges", ranges[described++]);
  };
  const auto data_of = [&](const Tensor& tensor) {
    return held.emplace_back(flat ? tensor.contiguous(format) : channels_last(op, tensor)).const_data_ptr();
  };
  const auto terms = [&](const OptionalTensor& values) {
    return given(values) ? held.emplace_back(values->contiguous()).const_data_ptr<float>() : nullptr;
  };
  c10::SmallVector<const void*, 8> data;
  for (const Tensor& input : inputs) {
    const int64_t channels = flat ? input.numel() : input.size(1);
    problem.inputs.push_back({channels, channels, range_of(input)});
    problem.output_stride += channels;
    data.push_back(data_of(input));
  }
  if (given(residual)) problem.residual_quantization = range_of(*residual);
  problem.images = flat ? 1 : output.size(0);
  problem.pixels = flat ? 1 : output.size(2) * output.size(3);
  problem.scale = terms(scale);
  problem.gated = given(scale) && scale->dim() == 4;
  problem.shift = terms(shift);
  const Context context = aten_context();
  const Buffers buffers{data.data(), given(residual) ? data_of(*residual) : nullptr, problem.scale, output.data_ptr()};
  as_operator(checks.op, [&] { run_layer(context, *prepare_elementwise(context, problem), buffers); });
  return output;
}

Tensor interleave(const Tensor& even, const Tensor& odd) {
  const Checks checks("interleave_channels", even);
  checks.rank("even", even, 4, "(batch, channels, height, width)");
  checks.sizes("odd", odd, even.sym_sizes());
  checks.dtype("even", even, {at::kFloat});
  checks.dtype("odd", odd, {at::kFloat});
  Tensor output =
      new_output(checks.op, even, {even.sym_size(0), even.sym_size(1) * 2, even.sym_size(2), even.sym_size(3)},
                 at::kFloat, at::MemoryFormat::ChannelsLast);
  if (!has_work(output)) return output;
  // Some channels of a channels-last tensor are read where they lie.
  const auto readable = [&](const Tensor& tensor) {
    const Layout layout = layout_of(tensor);
    const Extents extents{tensor.size(0), 1, tensor.size(2), tensor.size(3)};
    return layout == Layout{dense_strides(extents, layout.strides[kWidth])} ? tensor : channels_last(checks.op, tensor);
  };
  const Tensor first = readable(even);
  const Tensor second = readable(odd);
  const Interleaving problem{even.numel() / even.size(1), even.size(1), layout_of(first).strides[kWidth],
                             layout_of(second).strides[kWidth], output.size(1)};
  const void* data[] = {first.const_data_ptr(), second.const_data_ptr()};
  const Context context = aten_context();
  run_layer(context, *prepare_interleave(context, problem), {.inputs = data, .output = output.data_ptr()});
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_operator<interleave>(library, "interleave_channels(Tensor even, Tensor odd) -> Tensor");
  define_operator<fused_elementwise>(
      library,
      "fused_elementwise(Tensor[] inputs, Tensor[]? ranges, Tensor? scale, Tensor? shift, Tensor? residual, "
      "str activation='none', float low=0., float high=0., Tensor? output_range=None) -> Tensor");
}

}  // namespace torch_ext
