#include "ops/elementwise/elementwise.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/memory.h"

namespace torch_ext {
namespace {

constexpr int64_t kFlatRow = 256;            // elements, where no term depends on the channel
constexpr int64_t kBlockElements = 8 << 10;  // written by one input after another while they stay in L1
constexpr double kOperationsPerElement = 0.4;

template <class T>
RowsJob<T> rows_of(const void* data, const ElementwiseInput& input, Range block, int64_t output_stride,
                   int64_t channel) {
  return {static_cast<const T*>(data) + block.begin * input.stride,
          input.stride,
          block.size(),
          input.channels,
          nullptr,
          output_stride,
          channel};
}

// Rounding would turn them into ordinary numbers.
void require_finite(const CommonKernels& kernels, const float* values, int64_t rows, int64_t columns, int64_t stride) {
  if (kernels.rows.are_finite(values, rows, columns, stride)) return;
  throw std::invalid_argument(
      "a NaN or an infinity has reached an int8 layer, and uint8 cannot hold it. Clean the input, as with "
      "torch.nan_to_num, or use a precision that passes such values on");
}

bool is_flat(const Elementwise& problem) {
  const ElementwiseInput& input = problem.inputs[0];
  return problem.inputs.size() == 1 && problem.scale == nullptr && problem.shift == nullptr && !problem.gated &&
         problem.slopes == nullptr && input.stride == input.channels && problem.output_stride == input.channels;
}

Pass flat_pass(const Context& context, Elementwise problem, int64_t rows, int64_t length) {
  problem.images = 1;
  problem.pixels = rows;
  problem.inputs[0].channels = length;
  problem.inputs[0].stride = problem.output_stride = kFlatRow;
  return {context, problem};
}

// A row is `length` elements of each operand if that is given, and else a pixel.
RowGeometry geometry_of(const Elementwise& problem, int64_t rows, std::optional<int64_t> length = std::nullopt) {
  const auto bytes = [&](int64_t stride, const std::optional<Quantization>& quantization) {
    return length.value_or(stride) * (quantization ? 1 : int64_t{sizeof(float)});
  };
  std::vector<int64_t> input_bytes;
  input_bytes.reserve(problem.inputs.size());
  for (const ElementwiseInput& input : problem.inputs) input_bytes.push_back(bytes(input.stride, input.quantization));
  return pointwise_rows(rows, std::move(input_bytes), bytes(problem.output_stride, problem.residual_quantization),
                        bytes(problem.output_stride, problem.output_quantization));
}

}  // namespace

Pass::Pass(const Context& context, Elementwise problem) : target_(context.target), problem_(std::move(problem)) {
  quantized_ = problem_.output_quantization || problem_.residual_quantization;
  for (const ElementwiseInput& input : problem_.inputs) {
    channels_ += input.channels;
    quantized_ |= input.quantization.has_value();
  }
  if (!quantized_) return;
  const Elementwise& p = problem_;
  requantization_ = requantization(p.output_quantization, p.residual_quantization, p.activation);
  for (const ElementwiseInput& input : p.inputs) {
    const Quantization from = input.quantization.value_or(Quantization{});
    offsets_.insert(offsets_.end(), input.channels, -from.zero_point);
    scales_.insert(scales_.end(), input.channels, from.scale);
  }
  shifts_.resize(channels_);
  for (int64_t c = 0; c < channels_; ++c) {
    if (!p.gated) scales_[c] = scales_[c] * (p.scale == nullptr ? 1 : p.scale[c]) * requantization_.factor;
    if (p.shift != nullptr) shifts_[c] = p.shift[c] * requantization_.factor;
  }
}

void Pass::run(const Buffers& buffers, Range pixels, int64_t first_stored) const {
  const int64_t size = problem_.pixels;
  for (int64_t image = pixels.begin / size; image * size < pixels.end; ++image) {
    run_image(buffers, image, {larger(pixels.begin, image * size), smaller(pixels.end, (image + 1) * size)},
              first_stored);
  }
}

// Calls visit(data, input, its first channel in the output, block of pixels).
template <class Visit>
void Pass::each_block(const Buffers& buffers, Range pixels, Visit visit) const {
  const int64_t step = larger(kBlockElements / channels_, 8);
  for (int64_t first = pixels.begin; first < pixels.end; first += step) {
    int64_t channel = 0;
    const void* const* data = buffers.inputs;
    for (const ElementwiseInput& input : problem_.inputs) {
      visit(*data++, input, channel, Range{first, smaller(pixels.end, first + step)});
      channel += input.channels;
    }
  }
}

void Pass::run_image(const Buffers& buffers, int64_t image, Range pixels, int64_t first_stored) const {
  const Elementwise& p = problem_;
  const CommonKernels& kernels = *target_->common;
  const int64_t stride = p.output_stride;
  const float* scale = p.gated ? static_cast<const float*>(buffers.gate) + image * channels_ : p.scale;
  if (!quantized_) {
    return each_block(
        buffers, pixels, [&](const void* data, const ElementwiseInput& input, int64_t channel, Range block) {
          const auto* residual = static_cast<const float*>(buffers.residual);
          kernels.float32.product.finish(
              rows_of<float>(data, input, block, stride, channel),
              {static_cast<float*>(buffers.output) + (block.begin - first_stored) * stride, scale, p.shift,
               residual == nullptr ? nullptr : residual + block.begin * stride, 1, p.activation, p.slopes});
        });
  }
  const Scratch<float> gated(p.gated ? channels_ : 0);
  for (int64_t c = 0; p.gated && c < channels_; ++c) gated[c] = scales_[c] * scale[c] * requantization_.factor;
  if (p.gated && p.output_quantization) require_finite(kernels, scale, 1, channels_, channels_);
  QuantEpilogue epilogue = requantization_.epilogue;
  epilogue.offset = offsets_.data();
  epilogue.scale = p.gated ? gated.data() : scales_.data();
  epilogue.bias = shifts_.data();
  epilogue.slopes = p.slopes;
  each_block(buffers, pixels, [&](const void* data, const ElementwiseInput& input, int64_t channel, Range block) {
    const int64_t stored = (block.begin - first_stored) * stride;
    epilogue.output = static_cast<char*>(buffers.output) + stored * (p.output_quantization ? 1 : 4);
    if (p.residual_quantization)
      epilogue.residual = static_cast<const uint8_t*>(buffers.residual) + block.begin * stride;
    if (input.quantization)
      return kernels.requantize_bytes(rows_of<uint8_t>(data, input, block, stride, channel), epilogue);
    const RowsJob<float> rows = rows_of<float>(data, input, block, stride, channel);
    if (p.output_quantization) require_finite(kernels, rows.input, block.size(), input.channels, input.stride);
    kernels.requantize_floats(rows, epilogue);
  });
}

Quantization checked_quantization(const char* name, const float* values, int64_t count) {
  const float scale = values[0];
  const float zero_point = values[1];
  const float lowest = count == 4 ? values[2] : 0;
  const float highest = count == 4 ? values[3] : UINT8_MAX;
  if (!(lowest >= 0 && lowest <= highest && highest <= UINT8_MAX))
    throw std::invalid_argument(name + std::string(" must have bounds in [0, 255] that do not cross"));
  if (std::isnormal(scale) && scale > 0 && zero_point >= 0 && zero_point <= UINT8_MAX)
    return {scale, static_cast<int32_t>(zero_point), static_cast<int32_t>(lowest), static_cast<int32_t>(highest)};
  std::ostringstream message;
  message << name << " must hold a positive, finite scale and a zero point in [0, 255], got " << scale << " and "
          << zero_point;
  throw std::invalid_argument(message.str());
}

Requantization requantization(std::optional<Quantization> output, std::optional<Quantization> residual,
                              const Activation& activation) {
  Requantization result{{.type = QuantOutput::float32, .activation = activation}, 1};
  QuantEpilogue& epilogue = result.epilogue;
  if (output) {
    const float inverse = 1 / output->scale;
    epilogue.type = QuantOutput::bytes;
    epilogue.zero_point = output->zero_point;
    const auto lowest = static_cast<float>(output->lowest - epilogue.zero_point);
    const auto highest = static_cast<float>(output->highest - epilogue.zero_point);
    epilogue.low = lowest;
    epilogue.high = highest;
    if (activation.kind == ActivationKind::clamp) {  // it joins the clamp to the byte's range
      epilogue.low = std::clamp(static_cast<float>(activation.low) * inverse, lowest, highest);
      epilogue.high = std::clamp(static_cast<float>(activation.high) * inverse, lowest, highest);
      epilogue.activation = {};
    }
    (epilogue.activation.kind == ActivationKind::none ? result.factor : epilogue.after_activation) = inverse;
  }
  if (residual) {
    epilogue.residual_scale = residual->scale * result.factor;
    epilogue.residual_zero = residual->zero_point;
  }
  return result;
}

Prepared prepare_elementwise(const Context& context, const Elementwise& problem) {
  const Pass pass(context, problem);
  const int64_t pixels = problem.images * problem.pixels;
  const int64_t elements = pixels * pass.channels();
  const double work = static_cast<double>(elements) * kOperationsPerElement;
  if (!is_flat(problem)) {
    return split_layer(
        context, "elementwise", pixels, work, [pass](Range range, const Buffers& buffers) { pass.run(buffers, range); },
        geometry_of(problem, pixels));
  }
  // Channels are all alike, so long rows replace them, and one short row takes what is left.
  const int64_t rows = ceil_div(elements, kFlatRow);
  const auto run = [rows, whole = flat_pass(context, problem, rows, kFlatRow),
                    last = flat_pass(context, problem, rows, elements - (rows - 1) * kFlatRow)](
                       Range range, const Buffers& buffers) {
    whole.run(buffers, {range.begin, smaller(range.end, rows - 1)});
    if (range.end == rows) last.run(buffers, {rows - 1, rows});
  };
  return split_layer(context, "elementwise", rows, work, run, geometry_of(problem, rows, kFlatRow));
}

}  // namespace torch_ext
