#include "engine/layers.h"

#include <utility>

#include "ops/elementwise/gather.h"
#include "ops/elementwise/interleave.h"
#include "ops/pool/pool.h"
#include "ops/resize/resize.h"

namespace torch_ext::engine {
namespace {

// Such a bias cancels an offset in the input, as a batch norm's does, but not the error of rounding that offset.
bool has_large_bias(const float* bias, int64_t channels) {
  constexpr double kLargestBias = 8;  // the root of the mean square; activations are of the order of 1
  double squares = 0;
  for (int64_t c = 0; bias != nullptr && c < channels; ++c) squares += static_cast<double>(bias[c]) * bias[c];
  return squares > kLargestBias * kLargestBias * static_cast<double>(channels);
}

}  // namespace

Extents extents_of(const Shape<int64_t>& shape) {
  const auto& sizes = shape.sizes;
  if (shape.is_image()) return {sizes[0], sizes.size() == 5 ? sizes[2] : 1, sizes[sizes.size() - 2], sizes.back()};
  int64_t rows = 1;
  for (size_t dim = 0; dim + 1 < shape.sizes.size(); ++dim) rows *= shape.sizes[dim];
  return {1, 1, 1, rows};
}

std::vector<int64_t> strides_of(const Shape<int64_t>& shape, const Layout& layout) {
  const int64_t rank = std::ssize(shape.sizes);
  std::vector<int64_t> strides(rank);
  for (int64_t dim = rank - 1, row = layout.strides[kWidth]; dim >= 0; --dim) {
    if (std::cmp_equal(dim, shape.channel_dim())) {
      strides[dim] = layout.channel_stride;
    } else if (shape.is_image()) {
      strides[dim] = layout.strides[dim == 0 ? 0 : kAxes - (rank - dim)];
    } else {
      strides[dim] = std::exchange(row, row * shape.sizes[dim]);
    }
    if (shape.sizes[dim] == 1) strides[dim] = 0;
  }
  return strides;
}

bool Layers::takes_any_layout(const Step& step) {
  return !step.weight.empty() || (step.kind >= Kind::attention && step.kind <= Kind::divide) ||
         step.kind == Kind::pixel_shuffle;
}

std::shared_ptr<Layers::Terms> Layers::terms_of(int64_t index) const {
  const Step& step = program_.steps[index];
  const int64_t channels = shapes_[index].channels();
  auto terms = std::make_shared<Terms>();
  FloatEpilogue<float>& epilogue = terms->epilogue;
  epilogue = {.scale = floats(step.scale),
              .bias = floats(step.bias),
              .activation = step.activation,
              .slopes = floats(step.slopes)};
  if (epilogue.slopes != nullptr && weights_.tensors[step.slopes[0]].shape.sizes[0] == 1)
    epilogue.activation = {ActivationKind::leaky_relu, *std::exchange(epilogue.slopes, nullptr)};
  if (step.statistics.empty()) return terms;
  const float* const means = floats({step.statistics[0]});
  const float* const variances = floats({step.statistics[1]});
  const auto term = [](const float* values, int64_t c, double otherwise) {
    return values != nullptr ? values[c] : otherwise;
  };
  terms->folded.resize(2 * channels);
  for (int64_t c = 0; c < channels; ++c) {
    const double scale = term(epilogue.scale, c, 1) / std::sqrt(variances[c] + step.epsilon[0]);
    terms->folded[c] = static_cast<float>(scale);
    terms->folded[channels + c] =
        static_cast<float>((term(epilogue.bias, c, 0) - means[c]) * scale + term(floats(step.shift), c, 0));
  }
  epilogue.scale = terms->folded.data();
  epilogue.bias = epilogue.scale + channels;
  return terms;
}

const float* Layers::floats(const Numbers& weight) const {
  return weight.empty() ? nullptr : static_cast<const float*>(weights_.tensors[weight[0]].data);
}

std::optional<Quantization> Layers::range(const Numbers& ranges, size_t position) const {
  if (position >= ranges.size()) return std::nullopt;
  return checked_quantization("a range", floats({ranges[position]}), weights_.tensors[ranges[position]].shape.sizes[0]);
}

ConvShape Layers::conv_shape(int64_t index) const {
  const Step& step = program_.steps[index];
  const Shape<int64_t>& input = shapes_[step.inputs[0]];
  ConvShape shape{{}, input.channels(), shapes_[index].channels(), step.groups.empty() ? 1 : step.groups[0]};
  for (int axis = 0; axis < kAxes; ++axis)
    shape.axes[axis] = {extents_of(input)[axis], extents_of(shapes_[index])[axis]};
  for (size_t dim = 0; dim < step.stride.size(); ++dim) {
    Window& window = shape.axes[kAxes - step.stride.size() + dim];
    window.taps = step.weight.empty() ? step.kernel[dim] : weights_.tensors[step.weight[0]].shape.sizes[dim + 2];
    window.stride = step.stride[dim];
    window.dilation = step.dilation.empty() || window.taps == 1 ? 1 : step.dilation[dim];
    window.padding = step.padding[dim];
  }
  return shape;
}

Filter Layers::filter_of(int64_t index, std::string use, Terms& terms) const {
  const Step& step = program_.steps[index];
  const TensorInfo& weight = weights_.tensors[step.weight[0]];
  Layout layout = weight.layout;
  if (step.is_transposed()) {
    std::swap(layout.strides[kBatch], layout.channel_stride);
    use += transposed_use(conv_shape(index));
  }
  terms.packings = weights_.packings(step.weight[0], use);
  return {.data = weight.data, .layout = layout, .kept = terms.packings.get()};
}

Layers::Held<ConvProblem<Float32>> Layers::float_conv(int64_t index, const Layout& input, const Layout& output) const {
  const Step& step = program_.steps[index];
  const auto terms = terms_of(index);
  return {{.shape = conv_shape(index),
           .input = {.layout = input, .border = static_cast<Border>(step.border.empty() ? 0 : step.border[0])},
           .filter = filter_of(index, "", *terms),
           .epilogue = terms->epilogue,
           .output = output,
           .int16 = !step.int16.empty() && !has_large_bias(terms->epilogue.bias, shapes_[index].channels())},
          terms};
}

Layers::Held<QuantizedConv> Layers::quantized_conv(int64_t index, const Layout& input, const Layout& output) const {
  const Step& step = program_.steps[index];
  const auto terms = std::make_shared<Terms>();
  const Quantization input_range = *range(step.ranges, 0);
  return {{conv_shape(index), input, output, filter_of(index, quantized_use(input_range), *terms), floats(step.scale),
           floats(step.bias), input_range, range(step.ranges, 1), range(step.output_range, 0), step.activation},
          terms};
}

bool Layers::only_copies(int64_t pass) const {
  const Step& step = program_.steps[pass];
  if (step.kind != Kind::pass || step.has_vectors() || step.operands().size() > step.inputs.size()) return false;
  if (step.activation.kind != ActivationKind::none) return false;
  if (step.output_range.empty()) return step.ranges.empty() && step.inputs.size() > 1;
  const Quantization wanted = *range(step.output_range, 0);
  return step.ranges.size() == step.inputs.size() &&
         std::ranges::all_of(step.ranges, [&](int64_t each) { return range({each}, 0) == wanted; });
}

Elementwise Layers::elementwise(int64_t index, const std::vector<Layout>& inputs, const Layout& output,
                                const Terms& terms) const {
  const Step& step = program_.steps[index];
  const Extents extents = extents_of(shapes_[index]);
  std::vector<ElementwiseInput> operands;
  size_t described = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape<int64_t>& shape = shapes_[step.inputs[i]];
    operands.push_back({shape.channels(), inputs[i].strides[kWidth],
                        shape.dtype == Dtype::uint8 ? range(step.ranges, described++) : std::nullopt});
  }
  return {.inputs = operands,
          .images = extents[kBatch],
          .pixels = volume(extents) / extents[kBatch],
          .scale = terms.epilogue.scale,
          .gated = !step.gate.empty(),
          .shift = terms.epilogue.bias,
          .residual_quantization = range(step.ranges, described),
          .activation = terms.epilogue.activation,
          .output_stride = output.strides[kWidth],
          .output_quantization = range(step.output_range, 0),
          .slopes = terms.epilogue.slopes};
}

template <class T>
Prepared Layers::pool(const Step& step, const ConvShape& shape, int64_t input_stride, int64_t output_stride) const {
  PoolJob<T> job{nullptr,
                 nullptr,
                 shape.axes[kBatch].input * shape.axes[kDepth].input,
                 shape.in_channels,
                 shape.axes[kHeight],
                 shape.axes[kWidth],
                 {},
                 input_stride,
                 output_stride};
  if (step.kind == Kind::max_pool) return prepare_max_pool(context_, job);
  const Quantization from = range(step.ranges, 0).value_or(Quantization{});
  if (step.kind == Kind::avg_pool)
    return prepare_average_pool(context_, job, {nullptr, sizeof(T) == 1, step.count_padding[0] != 0, from.zero_point});
  job.vertical.taps = job.vertical.input;
  job.horizontal.taps = job.horizontal.input;
  return prepare_average_pool(context_, job, {nullptr, false, false, from.zero_point, from.scale});
}

std::optional<Shape<int64_t>> Layers::preliminary_shape(int64_t index) const {
  const Step& step = program_.steps[index];
  if (step.kind == Kind::group_norm) return {{Dtype::float32, {group_norm(index, {}, {}).moments()}}};
  if (step.kernel.size() != 3) return std::nullopt;
  Shape<int64_t> planes = shapes_[index];  // a volume is pooled plane by plane, and then along its depth
  planes.sizes[2] = shapes_[step.inputs[0]].sizes[2];
  return planes;
}

Prepared Layers::prepare_preliminary(int64_t index, const Layout& input) const {
  const Step& step = program_.steps[index];
  if (step.kind == Kind::group_norm) return prepare_group_moments(context_, group_norm(index, input, {}));
  return pool<float>(step, conv_shape(index), input.strides[kWidth], shapes_[index].channels());
}

Prepared Layers::prepare(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const {
  const Step& step = program_.steps[index];
  const Shape<int64_t>& input = shapes_[step.inputs[0]];
  switch (step.kind) {
    case Kind::conv:
    case Kind::linear:
    case Kind::transposed_conv: {
      const auto [problem, terms] = float_conv(index, inputs[0], output);
      Prepared layer = step.is_transposed() ? prepare_transposed_conv(context_, problem)
                                            : prepare_float_conv<float>(context_, problem);
      layer->keep_alive(terms);
      return layer;
    }
    case Kind::int8_conv:
    case Kind::int8_linear:
    case Kind::int8_transposed_conv: {
      const auto [problem, terms] = quantized_conv(index, inputs[0], output);
      Prepared layer = step.is_transposed() ? prepare_quantized_transposed(context_, problem)
                                            : prepare_quantized_conv(context_, problem);
      layer->keep_alive(terms);
      return layer;
    }
    case Kind::pass: {
      const auto terms = terms_of(index);
      Prepared layer = prepare_elementwise(context_, elementwise(index, inputs, output, *terms));
      layer->keep_alive(terms);
      return layer;
    }
    case Kind::layer_norm:
    case Kind::rms_norm:
      return row_norm(index, inputs[0], output);
    case Kind::group_norm:
      return prepare_group_norm(context_, group_norm(index, inputs[0], output));
    case Kind::softmax:
      return softmax(index, inputs[0], output);
    case Kind::attention:
      return attention(index, inputs, output);
    case Kind::add:
    case Kind::subtract:
    case Kind::multiply:
    case Kind::divide:
      return arithmetic(index, inputs, output);
    case Kind::resize:
      return resize(index, inputs[0], output);
    case Kind::pixel_shuffle:
      return prepare_pixel_shuffle(context_,
                                   {extents_of(input), shapes_[index].channels(), step.size[0], inputs[0], output});
    case Kind::interleave:
      return prepare_interleave(
          context_, {volume(extents_of(input)), input.channels(), inputs[0].strides[kWidth], inputs[1].strides[kWidth],
                     output.strides[kWidth], input.dtype == Dtype::uint8});
    case Kind::gather:
      return prepare_gather(context_, {volume(extents_of(input)), volume(extents_of(shapes_[index])), input.channels(),
                                       inputs[0].strides[kWidth], inputs[1].strides[kWidth], output.strides[kWidth]});
    default:
      break;
  }
  ConvShape shape = conv_shape(index);
  if (step.kernel.size() == 3) {
    const int64_t plane = shape.axes[kHeight].output * shape.axes[kWidth].output;
    shape.axes = {shape.axes[kBatch], Window{}, shape.axes[kDepth], Window{plane, plane}};
  }
  return input.dtype == Dtype::uint8 ? pool<uint8_t>(step, shape, inputs[0].strides[kWidth], output.strides[kWidth])
                                     : pool<float>(step, shape, inputs[0].strides[kWidth], output.strides[kWidth]);
}

Prepared Layers::prepare_chain(const Numbers& convs, const Layout& input, const Layout& output) const {
  const auto chain = [&](auto describe) {
    std::vector<decltype((this->*describe)(0, input, output))> held;
    held.reserve(convs.size());
    for (const int64_t index : convs) held.push_back((this->*describe)(index, input, output));
    Prepared layer =
        prepare_conv_chain(context_, held[0].problem, held[1].problem, held.size() > 2 ? &held[2].problem : nullptr);
    for (size_t i = 0; layer && i < held.size(); ++i) layer->keep_alive(held[i].terms);
    return layer;
  };
  return program_.steps[convs[0]].is_int8() ? chain(&Layers::quantized_conv) : chain(&Layers::float_conv);
}

Prepared Layers::prepare_pass_and_conv(int64_t pass, int64_t conv, const std::vector<Layout>& inputs,
                                       const Layout& output) const {
  const auto terms = terms_of(pass);
  const auto staged = [&](const auto& held) {
    Prepared layer = torch_ext::prepare_pass_and_conv(context_, elementwise(pass, inputs, {}, *terms), held.problem);
    if (layer) layer->keep_alive(terms);
    if (layer) layer->keep_alive(held.terms);
    return layer;
  };
  return program_.steps[conv].is_int8() ? staged(quantized_conv(conv, {}, output))
                                        : staged(float_conv(conv, {}, output));
}

double Layers::flops(int64_t index) const {
  const Step& step = program_.steps[index];
  if (step.kind == Kind::attention) {
    const auto& key = shapes_[step.inputs[1]].sizes;
    const int64_t columns = elements_of(shapes_[step.inputs[0]]) + elements_of(shapes_[index]);
    return static_cast<double>(columns) * static_cast<double>(key[key.size() - 2]) * (step.causal[0] != 0 ? 1 : 2);
  }
  if (step.weight.empty()) return 0;
  const Shape<int64_t>& pixels = shapes_[step.is_transposed() ? step.inputs[0] : index];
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
