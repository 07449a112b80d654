#include "bindings/conv_geometry.h"

namespace torch_ext {

ConvGeometry::ConvGeometry(const Checks& checks, c10::SymIntArrayRef input, c10::SymIntArrayRef weight,
                           const ConvOptions& options)
    : input_(input),
      weight_(weight),
      dimensions_(static_cast<int64_t>(input.size()) - 2),
      groups_(options.groups),
      stride_(checks.per_dimension("stride", options.stride, dimensions_, 1)),
      dilation_(checks.per_dimension("dilation", options.dilation, dimensions_, 1)),
      output_{input[0], weight[0]} {
  const char* op = checks.op;
  const bool asymmetric = static_cast<int64_t>(options.padding.size()) == 2 * dimensions_;
  padding_ = checks.per_dimension("padding", asymmetric ? options.padding.slice(0, dimensions_) : options.padding,
                                  dimensions_, 0);
  const auto ends =
      asymmetric ? checks.per_dimension("padding", options.padding.slice(dimensions_), dimensions_, 0) : padding_;

  TORCH_CHECK(groups_ >= 1 && groups_ <= kLargestWindowValue, op, ": groups must be positive and below 2^31, got ",
              groups_);
  TORCH_EXT_CHECK_SIZE((weight[0] % groups_).sym_eq(0), op, ": groups (", groups_, ") must divide the ", weight[0],
                       " output channels of weight");
  double filter_size = 1;
  for (const c10::SymInt& size : weight.slice(1))
    filter_size *= static_cast<double>(larger(1, size.maybe_as_int().value_or(1)));
  TORCH_CHECK(filter_size <= kLargestWindowValue, op, ": weight of size ", weight,
              " is too large; one filter must have fewer than 2^31 elements");
  TORCH_EXT_CHECK_SIZE(input[1].sym_eq(weight[1] * groups_), op, ": input has ", input[1],
                       " channels, but weight of size ", weight, " with groups=", groups_, " takes ",
                       weight[1] * groups_);

  for (int64_t dim = 0; dim < dimensions_; ++dim) {
    const c10::SymInt& size = input[dim + 2];
    const c10::SymInt& taps = weight[dim + 2];
    TORCH_CHECK(size.maybe_as_int().value_or(0) <= kLargestSize, op, ": input of size ", input,
                " is too large; the limit is 2^44 along a dimension");
    TORCH_EXT_CHECK_SIZE(taps.sym_ge(1), op, ": weight must have at least one tap in each dimension, got size ",
                         weight);
    const c10::SymInt slack = size + (padding_[dim] + ends[dim]) - ((taps - 1) * dilation_[dim] + 1);
    TORCH_EXT_CHECK_SIZE(slack.sym_ge(0), op, ": input of size ", input, " with padding ", options.padding,
                         " is smaller than the kernel: weight has size ", weight, " and dilation ", options.dilation);
    output_.push_back(slack / stride_[dim] + 1);
  }
}

ConvShape ConvGeometry::shape() const {
  ConvShape shape{{}, input_[1].expect_int(), weight_[0].expect_int(), groups_};
  shape.axes[kBatch].input = shape.axes[kBatch].output = input_[0].expect_int();
  for (int64_t dim = 0; dim < dimensions_; ++dim) {
    Window& window = shape.axes[kAxes - dimensions_ + dim];
    window = {input_[dim + 2].expect_int(),
              output_[dim + 2].expect_int(),
              weight_[dim + 2].expect_int(),
              stride_[dim],
              dilation_[dim],
              padding_[dim]};
    if (window.taps == 1) window.dilation = 1;
  }
  return shape;
}

at::MemoryFormat conv_output_format(const Tensor& input, const Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format != at::MemoryFormat::Contiguous ? format : weight.suggest_memory_format();
}

SymSizes linear_output_sizes(const Checks& checks, const Tensor& input, const Tensor& weight) {
  checks.rank("weight", weight, 2, "(out_features, in_features)");
  TORCH_CHECK(input.dim() >= 1, checks.op, ": input must have at least one dimension");
  TORCH_EXT_CHECK_SIZE(input.sym_size(-1).sym_eq(weight.sym_size(1)), checks.op, ": input has ", input.sym_size(-1),
                       " features, but weight takes ", weight.sym_size(1));
  SymSizes sizes(input.sym_sizes().begin(), input.sym_sizes().end());
  sizes.back() = weight.sym_size(0);
  return sizes;
}

LinearGeometry linear_geometry(const Tensor& weight, const Tensor& output) {
  ConvShape shape{{}, weight.size(1), weight.size(0)};
  shape.axes[kWidth].input = shape.axes[kWidth].output = output.numel() / shape.out_channels;
  return {shape,
          {{dense_strides(shape.outputs(), shape.in_channels)},
           {{weight.stride(0)}, weight.stride(1)},
           {dense_strides(shape.outputs(), shape.out_channels)}}};
}

}  // namespace torch_ext
