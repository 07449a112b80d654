// The steps that have no filter to pack: norms, softmax, attention, arithmetic and resizing.
#include "engine/layers.h"
#include "ops/attention/attention.h"
#include "ops/elementwise/broadcast.h"
#include "ops/norm/softmax.h"
#include "ops/resize/resize.h"

namespace torch_ext::engine {
namespace {

// As PyTorch broadcasts them, to `rank` dimensions.
std::vector<int64_t> broadcast_strides(const Shape<int64_t>& shape, const Layout& layout, size_t rank) {
  std::vector<int64_t> strides = strides_of(shape, layout);
  strides.insert(strides.begin(), rank - strides.size(), 0);
  return strides;
}

int64_t depth_of(const Shape<int64_t>& shape, int64_t heads) {
  return shape.sizes.back() / (shape.is_image() ? 1 : heads);
}

HeadStrides head_strides(const Shape<int64_t>& shape, const Layout& layout, int64_t heads) {
  const std::vector<int64_t> strides = strides_of(shape, layout);
  if (shape.is_image()) return {strides[0], strides[1], strides[2], strides[3]};
  return {strides[0], depth_of(shape, heads), strides[1], 1};
}

}  // namespace

GroupNorm Layers::group_norm(int64_t index, const Layout& input, const Layout& output) const {
  const Step& step = program_.steps[index];
  const Extents extents = extents_of(shapes_[index]);
  return {.images = extents[kBatch],
          .pixels = volume(extents) / extents[kBatch],
          .channels = shapes_[index].channels(),
          .groups = step.groups[0],
          .input_stride = input.strides[kWidth],
          .output_stride = output.strides[kWidth],
          .weight = floats(step.scale),
          .bias = floats(step.shift),
          .epsilon = step.epsilon[0],
          .activation = terms_of(index)->epilogue.activation};
}

Prepared Layers::row_norm(int64_t index, const Layout& input, const Layout& output) const {
  const Step& step = program_.steps[index];
  return prepare_row_norm(context_, {.input_stride = input.strides[kWidth],
                                     .output_stride = output.strides[kWidth],
                                     .rows = {0, volume(extents_of(shapes_[index]))},
                                     .columns = shapes_[index].channels(),
                                     .weight = floats(step.scale),
                                     .bias = floats(step.shift),
                                     .epsilon = static_cast<float>(step.epsilon[0]),
                                     .centred = step.kind == Kind::layer_norm,
                                     .activation = step.activation});
}

// Along another axis than the channels, both sides are dense.
Prepared Layers::softmax(int64_t index, const Layout& input, const Layout& output) const {
  const Shape<int64_t>& shape = shapes_[index];
  const auto axis = static_cast<size_t>(program_.steps[index].axis[0]);
  const int64_t length = shape.sizes[axis];
  if (axis == shape.channel_dim())
    return prepare_softmax(context_,
                           {elements_of(shape) / length, length, 1, input.strides[kWidth], output.strides[kWidth]});
  const int64_t inner = larger(1, strides_of(shape, output)[axis]);
  return prepare_softmax(context_, {elements_of(shape) / length / inner, length, inner});
}

Prepared Layers::attention(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const {
  const Step& step = program_.steps[index];
  const auto shape = [&](int input) -> const Shape<int64_t>& { return shapes_[step.inputs[input]]; };
  const auto strides = [&](int input) { return head_strides(shape(input), inputs[input], step.heads[input]); };
  Attention problem{.batch = shapes_[index].sizes[0],
                    .heads = step.heads[0],
                    .key_heads = step.heads[1],
                    .value_heads = step.heads[2],
                    .queries = shapes_[index].sizes[1],
                    .keys = shape(1).sizes[shape(1).sizes.size() - 2],
                    .depth = depth_of(shape(0), step.heads[0]),
                    .value_depth = depth_of(shape(2), step.heads[2]),
                    .query = strides(0),
                    .key = strides(1),
                    .value = strides(2),
                    .mask_strides = {},
                    .output = head_strides(shapes_[index], output, step.heads[0]),
                    .scale = static_cast<float>(step.factor[0]),
                    .causal = step.causal[0] != 0,
                    .spelt_out = step.spelt_out[0] != 0,
                    .int16 = !step.int16.empty()};
  for (const int64_t mask : step.mask) {
    const std::vector<int64_t> own = broadcast_strides(shapes_[mask], inputs[3], 4);
    problem.mask_strides = {own[0], own[1], own[2], own[3]};
    problem.mask = shapes_[mask].dtype == Dtype::boolean ? Mask::booleans : Mask::floats;
  }
  return prepare_attention(context_, problem);
}

Prepared Layers::arithmetic(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const {
  const Step& step = program_.steps[index];
  const auto& sizes = shapes_[index].sizes;
  const auto left = broadcast_strides(shapes_[step.inputs[0]], inputs[0], sizes.size());
  const auto right = broadcast_strides(shapes_[step.inputs[1]], inputs[1], sizes.size());
  const auto result = strides_of(shapes_[index], output);
  std::vector<BroadcastAxis> axes(sizes.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) axes[dim] = {sizes[dim], left[dim], right[dim], result[dim]};
  const auto operation = static_cast<Arithmetic>(static_cast<int>(step.kind) - static_cast<int>(Kind::add));
  return prepare_broadcast(context_, axes,
                           {.left = {.activation = step.left},
                            .right = {.activation = step.right},
                            .operation = operation,
                            .activation = step.activation});
}

Prepared Layers::resize(int64_t index, const Layout& input, const Layout& output) const {
  const Step& step = program_.steps[index];
  Resize problem{.from = extents_of(shapes_[step.inputs[0]]),
                 .to = extents_of(shapes_[index]),
                 .dims = std::ssize(shapes_[index].sizes) - 2,
                 .channels = shapes_[index].channels(),
                 .input = input,
                 .output = output,
                 .linear = step.linear[0] != 0,
                 .align_corners = step.align_corners[0] != 0,
                 .bytes = shapes_[index].dtype == Dtype::uint8};
  std::ranges::copy_backward(step.factor, problem.factors.end());
  return prepare_resize(context_, problem);
}

}  // namespace torch_ext::engine
