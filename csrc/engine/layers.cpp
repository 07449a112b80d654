#include "engine/layers.h"

#include "ops/elementwise/interleave.h"
#include "ops/pool/pool.h"

namespace torch_ext::engine {

Extents extents_of(const Shape<int64_t>& shape) {
  if (shape.is_image()) return {shape.sizes[0], 1, shape.sizes[2], shape.sizes[3]};
  int64_t rows = 1;
  for (size_t dim = 0; dim + 1 < shape.sizes.size(); ++dim) rows *= shape.sizes[dim];
  return {1, 1, 1, rows};
}

const float* Layers::floats(const Numbers& weight) const {
  return weight.empty() ? nullptr : static_cast<const float*>(weights_.tensors[weight[0]].data);
}

std::optional<Quantization> Layers::range(const Numbers& ranges, size_t position) const {
  if (position >= ranges.size()) return std::nullopt;
  const float* pair = floats({ranges[position]});
  return checked_quantization("a range", pair[0], pair[1]);
}

ConvShape Layers::conv_shape(int64_t index) const {
  const Step& step = program_.steps[index];
  const Shape<int64_t>& input = shapes_[step.inputs[0]];
  ConvShape shape{{}, input.channels(), shapes_[index].channels(), step.groups.empty() ? 1 : step.groups[0]};
  for (int axis = 0; axis < kAxes; ++axis)
    shape.axes[axis] = {extents_of(input)[axis], extents_of(shapes_[index])[axis]};
  for (int dim = 0; dim < 2 && !step.stride.empty(); ++dim) {
    Window& window = shape.axes[kHeight + dim];
    window.taps = step.weight.empty() ? step.kernel[dim] : weights_.tensors[step.weight[0]].shape.sizes[dim + 2];
    window.stride = step.stride[dim];
    window.dilation = step.dilation.empty() || window.taps == 1 ? 1 : step.dilation[dim];
    window.padding = step.padding[dim];
  }
  return shape;
}

Layers::HeldConv Layers::float_conv(int64_t index, const Layout& input, const Layout& output) const {
  const Step& step = program_.steps[index];
  const TensorInfo& weight = weights_.tensors[step.weight[0]];
  Layout filter = weight.layout;
  std::string use;
  if (step.kind == Kind::transposed_conv) {
    std::swap(filter.strides[kBatch], filter.channel_stride);
    use = transposed_use(step.stride[0], step.stride[1]);
  }
  const auto packings = weights_.packings(step.weight[0], use);
  return {{.shape = conv_shape(index),
           .input = {nullptr, input},
           .filter = {.data = weight.data, .layout = filter, .kept = packings.get()},
           .epilogue = {.bias = floats(step.bias), .activation = step.activation},
           .output = output},
          packings};
}

Prepared Layers::quantized_conv(int64_t index, const Layout& input, const Layout& output) const {
  const Step& step = program_.steps[index];
  const TensorInfo& weight = weights_.tensors[step.weight[0]];
  const Quantization input_range = *range(step.ranges, 0);
  const auto packings = weights_.packings(step.weight[0], quantized_use(input_range));
  Prepared layer =
      prepare_quantized_conv(context_, {conv_shape(index),
                                        input,
                                        output,
                                        {.data = weight.data, .layout = weight.layout, .kept = packings.get()},
                                        floats(step.scale),
                                        floats(step.bias),
                                        input_range,
                                        range(step.ranges, 1),
                                        range(step.output_range, 0),
                                        step.activation});
  layer->keep_alive(packings);
  return layer;
}

Elementwise Layers::elementwise(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const {
  const Step& step = program_.steps[index];
  const Extents extents = extents_of(shapes_[index]);
  std::vector<Operand> operands;
  size_t described = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape<int64_t>& shape = shapes_[step.inputs[i]];
    operands.push_back({shape.channels(), inputs[i].strides[kWidth],
                        shape.dtype == Dtype::uint8 ? range(step.ranges, described++) : std::nullopt});
  }
  return {.inputs = operands,
          .images = extents[kBatch],
          .pixels = extents[kHeight] * extents[kWidth],
          .scale = floats(step.scale),
          .gated = !step.gate.empty(),
          .shift = floats(step.bias),
          .residual_quantization = range(step.ranges, described),
          .activation = step.activation,
          .output_stride = output.strides[kWidth],
          .output_quantization = range(step.output_range, 0)};
}

template <class T>
Prepared Layers::pool(int64_t index, const Layout& input, const Layout& output) const {
  const Step& step = program_.steps[index];
  const ConvShape shape = conv_shape(index);
  PoolJob<T> job{nullptr,
                 nullptr,
                 shape.axes[kBatch].input,
                 shape.in_channels,
                 shape.axes[kHeight],
                 shape.axes[kWidth],
                 {},
                 input.strides[kWidth],
                 output.strides[kWidth]};
  if (step.kind == Kind::max_pool) return prepare_max_pool(context_, job);
  const Quantization from = range(step.ranges, 0).value_or(Quantization{});
  if (step.kind == Kind::avg_pool)
    return prepare_average_pool(context_, job, {nullptr, sizeof(T) == 1, step.count_padding[0] != 0, from.zero_point});
  job.vertical.taps = job.vertical.input;
  job.horizontal.taps = job.horizontal.input;
  return prepare_average_pool(context_, job, {nullptr, false, false, from.zero_point, from.scale});
}

Prepared Layers::prepare(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const {
  const Step& step = program_.steps[index];
  const Shape<int64_t>& input = shapes_[step.inputs[0]];
  switch (step.kind) {
    case Kind::conv:
    case Kind::linear:
    case Kind::transposed_conv: {
      const auto [problem, packings] = float_conv(index, inputs[0], output);
      Prepared layer = step.kind == Kind::transposed_conv ? prepare_transposed_conv(context_, problem)
                                                          : prepare_float_conv<float>(context_, problem);
      layer->keep_alive(packings);
      return layer;
    }
    case Kind::int8_conv:
    case Kind::int8_linear:
      return quantized_conv(index, inputs[0], output);
    case Kind::pass:
      return prepare_elementwise(context_, elementwise(index, inputs, output));
    case Kind::interleave:
      return prepare_interleave(context_, {volume(extents_of(input)), input.channels(), inputs[0].strides[kWidth],
                                           inputs[1].strides[kWidth], output.strides[kWidth]});
    default:
      return input.dtype == Dtype::uint8 ? pool<uint8_t>(index, inputs[0], output)
                                         : pool<float>(index, inputs[0], output);
  }
}

Prepared Layers::prepare_chain(const Numbers& convs, const Layout& input, const Layout& output) const {
  std::vector<HeldConv> held;
  for (const int64_t index : convs) held.push_back(float_conv(index, input, output));
  Prepared layer =
      prepare_conv_chain(context_, held[0].problem, held[1].problem, held.size() > 2 ? &held[2].problem : nullptr);
  for (size_t i = 0; layer && i < held.size(); ++i) layer->keep_alive(held[i].packings);
  return layer;
}

Prepared Layers::prepare_pass_and_conv(int64_t pass, int64_t conv, const std::vector<Layout>& inputs,
                                       const Layout& output) const {
  const auto [problem, packings] = float_conv(conv, {}, output);
  Prepared layer = torch_ext::prepare_pass_and_conv(context_, elementwise(pass, inputs, {}), problem);
  if (layer) layer->keep_alive(packings);
  return layer;
}

double Layers::flops(int64_t index) const {
  const Step& step = program_.steps[index];
  if (step.weight.empty()) return 0;
  const Shape<int64_t>& pixels = shapes_[step.kind == Kind::transposed_conv ? step.inputs[0] : index];
  return 2 * static_cast<double>(volume(extents_of(pixels))) *
         static_cast<double>(elements_of(weights_.tensors[step.weight[0]].shape));
}

double Layers::weight_bytes(int64_t index) const {
  const Numbers& weight = program_.steps[index].weight;
  if (weight.empty()) return 0;
  const Shape<int64_t>& shape = weights_.tensors[weight[0]].shape;
  return static_cast<double>(elements_of(shape) * element_bytes(shape));
}

}  // namespace torch_ext::engine
