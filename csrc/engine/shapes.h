// Checks a program against its tensors, and finds the shape of every value.
#pragma once

#include <algorithm>
#include <cmath>
#include <sstream>
#include <stdexcept>

#include "base/arithmetic.h"
#include "engine/program.h"
#include "engine/value.h"

namespace torch_ext::engine {

template <class Size>
class ShapeInference {
  using Value = Shape<Size>;
  using Traits = SizeTraits<Size>;

 public:
  ShapeInference(const Program& program, const std::vector<Shape<int64_t>>& weights)
      : program_(program), weights_(weights) {}

  // One for each step. Throws std::invalid_argument.
  std::vector<Value> run(const std::vector<Value>& inputs) {
    require(std::ssize(inputs) == program_.inputs && std::ssize(weights_) == program_.weights, "the program takes ",
            program_.inputs, " inputs and ", program_.weights, " weights, got ", inputs.size(), " and ",
            weights_.size());
    auto next_input = inputs.begin();
    for (const Step& step : program_.steps) {
      step_ = &step;
      const Value value = step.kind == Kind::input ? *next_input++ : infer(step);
      require(value.dtype <= Dtype::int32 && !value.sizes.empty(),
              "inputs must have dtype float32, uint8, bool or int32, and a dimension, got ", value);
      double elements = 1;
      for (const Size& size : value.sizes) elements *= static_cast<double>(larger(1, Traits::known(size).value_or(1)));
      require(elements <= kMostElements, "a value of ", value, " is too large; the limit is 2^44 elements");
      values_.push_back(value);
    }
    return std::move(values_);
  }

 private:
  static constexpr double kMostElements = 0x1p44;
  static constexpr int64_t kLargestTransposedStride = 1024;  // each phase is a layer of its own
  static constexpr const char* kWantsFloats =
      "got an input of dtype uint8, but the model takes float32, quantized or not. Convert an image as for the "
      "original model, such as with x.float() / 255";

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (holds) return;
    std::ostringstream message;
    if (step_ != nullptr) message << kind_name(step_->kind) << (step_->name.empty() ? "" : " " + step_->name) << ": ";
    (message << ... << parts);
    throw std::invalid_argument(message.str());
  }

  Value infer(const Step& step) const {
    const Value& input = values_[step.inputs[0]];
    if (step.kind == Kind::gather) return gathered(input, values_[step.inputs[1]]);
    for (const int64_t index : step.inputs) {
      const Dtype widest = step.kind < Kind::layer_norm || step.kind == Kind::resize ? Dtype::uint8 : Dtype::float32;
      require(values_[index].dtype <= widest, "it cannot take ", values_[index]);
    }
    switch (step.kind) {
      case Kind::conv:
      case Kind::int8_conv:
        return weighted(convolved(windowed(input), filter(input.sizes.size())));
      case Kind::linear:
      case Kind::int8_linear:
        return weighted(multiplied(input, filter(2)));
      case Kind::transposed_conv:
      case Kind::int8_transposed_conv:
        return weighted(transposed(windowed(input), filter(input.sizes.size())));
      case Kind::max_pool:
      case Kind::avg_pool:
        return pooled(windowed(input));
      case Kind::mean:
        check_ranges();
        require(Traits::at_least(flat_image(input).sizes[2], 1) && Traits::at_least(input.sizes[3], 1), "got no pixel");
        return {Dtype::float32, {input.sizes[0], input.sizes[1], 1, 1}};
      case Kind::pass:
        return passed(input);
      case Kind::interleave:
        require_like("each input", values_[step.inputs[1]], flat_image(input));
        return with_channels(input, input.sizes[1] * 2);
      case Kind::slice:
        require(step.channels[0] <= step.channels[1] && Traits::at_least(input.channels(), step.channels[1]),
                "its channels lie outside ", input);
        return with_channels(input, step.channels[1] - step.channels[0]);
      case Kind::flatten:
        return {input.dtype, {flat_image(input).sizes[0], input.sizes[1] * input.sizes[2] * input.sizes[3]}};
      case Kind::unflatten:
        require(input.sizes.size() == 2, "input must be 2-D, got ", input);
        return {input.dtype, {input.sizes[0], input.sizes[1], 1, 1}};
      case Kind::layer_norm:
      case Kind::rms_norm:
      case Kind::group_norm:
        return normalized(input);
      case Kind::softmax:
        require(step.axis[0] < std::ssize(input.sizes), "its axis lies outside ", input);
        return input;
      case Kind::attention:
        return attended(input, values_[step.inputs[1]], values_[step.inputs[2]]);
      case Kind::add:
      case Kind::subtract:
      case Kind::multiply:
      case Kind::divide:
        return broadcast(input, values_[step.inputs[1]]);
      case Kind::resize:
        return resized(image(input));
      case Kind::pixel_shuffle:
        return shuffled(flat_image(input), step.size[0]);
      default:
        return input;
    }
  }

  bool is_int8() const { return step_->is_int8(); }

  // NOLINTBEGIN(bugprone-return-const-ref-from-parameter): each is given an element of values_
  const Value& image(const Value& value) const {
    require(value.is_image(), "input must be 4-D (batch, channels, height, width) or 5-D, got ", value);
    return value;
  }

  const Value& flat_image(const Value& value) const {
    require(value.sizes.size() == 4, "input must be 4-D (batch, channels, height, width), got ", value);
    return value;
  }

  const Value& windowed(const Value& value) const {
    const size_t dims = image(value).sizes.size() - 2;
    bool fits = step_->padding.size() == 2 * dims;
    for (const Numbers* field : {&step_->stride, &step_->dilation, &step_->kernel, &step_->extra})
      fits &= field->empty() || field->size() == dims;
    require(fits, "its window does not have the dimensions of ", value);
    return value;
  }

  // NOLINTEND(bugprone-return-const-ref-from-parameter)

  static Value with_channels(Value value, const Size& channels) {
    value.sizes[value.channel_dim()] = channels;
    return value;
  }

  static bool is_one(const Size& size) { return Traits::known(size) == 1; }

  void require_like(const char* name, const Value& value, const Value& wanted) const {
    bool same = value.dtype == wanted.dtype && value.sizes.size() == wanted.sizes.size();
    for (size_t dim = 0; same && dim < value.sizes.size(); ++dim)
      same = Traits::equal(value.sizes[dim], wanted.sizes[dim]);
    require(same, name, " must be ", wanted, ", got ", value);
  }

  void check_vectors(const char* name, const Numbers& indices, const Size& length) const {
    for (const int64_t index : indices) {
      const Shape<int64_t>& vector = weights_[index];
      require_like(name, {vector.dtype, {vector.sizes.begin(), vector.sizes.end()}}, {Dtype::float32, {length}});
    }
  }

  // The vectors of an epilogue or a norm.
  void check_terms(const Size& channels) const {
    const Step& step = *step_;
    check_vectors("bias", step.bias, channels);
    check_vectors("scale", step.scale, channels);
    check_vectors("shift", step.shift, channels);
    check_vectors("each of statistics", step.statistics, channels);
    require(step.statistics.empty() || !step.epsilon.empty(), "its statistics lack an epsilon");
    const bool is_float = step.ranges.empty() && step.output_range.empty() && step.gate.empty();
    require(is_float || (step.statistics.empty() && step.shift.empty() && step.slopes.empty()),
            "it has terms that only a plain float32 layer takes");
    for (const int64_t slopes : step.slopes) {
      const bool is_shared = step.kind == Kind::group_norm || weights_[slopes].sizes == std::vector<int64_t>{1};
      check_vectors("slopes", step.slopes, is_shared ? Size(1) : channels);
      require(step.activation.kind == ActivationKind::none, "it has both slopes and an activation");
    }
  }

  // One for each operand of bytes. An average may do without.
  void check_ranges() const {
    int64_t bytes = 0;
    for (const int64_t operand : step_->operands()) bytes += values_[operand].dtype == Dtype::uint8 ? 1 : 0;
    const bool may_lack = step_->kind == Kind::avg_pool || step_->kind == Kind::mean;
    require(std::ssize(step_->ranges) >= bytes || may_lack, kWantsFloats);
    require(std::ssize(step_->ranges) == bytes || (may_lack && step_->ranges.empty()), "it has ", step_->ranges.size(),
            " ranges for ", bytes, " inputs of dtype uint8");
    for (const Numbers* ranges : {&step_->ranges, &step_->output_range}) {
      for (const int64_t index : *ranges)
        check_vectors("a range", {index}, weights_[index].sizes == std::vector<int64_t>{4} ? 4 : 2);
    }
  }

  const std::vector<int64_t>& filter(size_t rank) const {
    const Shape<int64_t>& weight = weights_[step_->weight[0]];
    require(weight.sizes.size() == rank && weight.dtype == (is_int8() ? Dtype::int8 : Dtype::float32),
            "weight must be ", rank, "-D ", is_int8() ? "int8" : "float32", ", got ", weight);
    double elements = 1;
    for (size_t dim = 1; dim < rank; ++dim) elements *= static_cast<double>(larger(1, weight.sizes[dim]));
    require(elements <= INT32_MAX && weight.sizes[0] <= INT32_MAX, "weight of ", weight, " is too large");
    return weight.sizes;
  }

  // The terms that layers with a weight share.
  Value weighted(std::vector<Size> sizes) const {
    const Dtype operands = is_int8() ? Dtype::uint8 : Dtype::float32;
    const Value& input = values_[step_->inputs[0]];
    require(is_int8() || input.dtype != Dtype::uint8, kWantsFloats);
    require_like("input", input, {operands, input.sizes});
    const Value result{step_->output_range.empty() ? Dtype::float32 : Dtype::uint8, std::move(sizes)};
    for (const int64_t residual : step_->residual)
      require_like("residual", values_[residual], {operands, result.sizes});
    check_terms(result.channels());
    check_ranges();
    return result;
  }

  void require_channels(const Value& input, int64_t wanted) const {
    require(Traits::equal(input.channels(), wanted), "input has ", input.channels(), " channels, but weight takes ",
            wanted);
  }

  // `slack` is how far the first window can move.
  Size windows_in(const Value& input, const Size& slack, size_t dim) const {
    require(Traits::at_least(slack, 0), "input of ", input, " with its padding is smaller than the kernel");
    return slack / step_->stride[dim] + 1;
  }

  std::vector<Size> convolved(const Value& input, const std::vector<int64_t>& weight) const {
    const Step& step = *step_;
    require(weight[0] % step.groups[0] == 0, "groups must divide the ", weight[0], " output channels");
    require_channels(input, weight[1] * step.groups[0]);
    std::vector<Size> sizes{input.sizes[0], weight[0]};
    const size_t dims = step.stride.size();
    for (size_t dim = 0; dim < dims; ++dim) {
      require(weight[dim + 2] >= 1, "weight must have at least one tap in each dimension");
      if (const int64_t border = step.border.empty() ? 0 : step.border[0]; border != 0) {
        const int64_t mirrored = border == 1 ? larger(step.padding[dim], step.padding[dim + dims]) : 0;
        require(border <= 2 && Traits::at_least(input.sizes[dim + 2], mirrored + 1), "its border does not fit ", input);
      }
      const int64_t span = (weight[dim + 2] - 1) * step.dilation[dim] + 1;
      sizes.push_back(
          windows_in(input, input.sizes[dim + 2] + (step.padding[dim] + step.padding[dim + dims] - span), dim));
    }
    return sizes;
  }

  std::vector<Size> multiplied(const Value& input, const std::vector<int64_t>& weight) const {
    require(!input.is_image(), "input must not be 4-D or 5-D");
    require_channels(input, weight[1]);
    std::vector<Size> sizes = input.sizes;
    sizes.back() = weight[0];
    return sizes;
  }

  std::vector<Size> transposed(const Value& input, const std::vector<int64_t>& weight) const {
    const Step& step = *step_;
    require_channels(input, weight[0]);
    const int64_t groups = step.groups.empty() ? 1 : step.groups[0];
    require(weight[0] % groups == 0 && groups <= larger(1, weight[0]), "groups must divide the ", weight[0],
            " input channels");
    std::vector<Size> sizes{input.sizes[0], weight[1] * groups};
    const size_t dims = step.stride.size();
    for (size_t dim = 0; dim < dims; ++dim) {
      const Size& size = input.sizes[dim + 2];
      require(Traits::known(size).value_or(0) <= INT32_MAX, "input of ", input, " is too large");
      require(weight[dim + 2] >= 1 && step.stride[dim] <= kLargestTransposedStride, "it has no tap, or a stride above ",
              kLargestTransposedStride);
      const int64_t span = (weight[dim + 2] - 1) * (step.dilation.empty() ? 1 : step.dilation[dim]) + 1;
      const int64_t margin = span + step.extra[dim] - step.padding[dim] - step.padding[dim + dims];
      sizes.push_back((size - 1) * step.stride[dim] + margin);
      require(Traits::at_least(sizes.back(), 1), "the padding leaves no output for input of ", input);
    }
    return sizes;
  }

  Value pooled(const Value& input) const {
    const Step& step = *step_;
    if (step.kind == Kind::avg_pool) check_ranges();
    Value result = input;
    const size_t dims = step.stride.size();
    require(dims == 2 || input.dtype == Dtype::float32, "it cannot take ", input);
    for (size_t dim = 0; dim < dims; ++dim) {
      const int64_t padding = step.padding[dim];
      require(padding <= step.kernel[dim] / 2 && padding == step.padding[dim + dims],
              "padding must be even, and at most half of the kernel");
      require(Traits::at_least(input.sizes[dim + 2], 1), "got no pixel");
      // ceil_mode adds a last window if it starts inside the input.
      const int64_t span = (step.kernel[dim] - 1) * (step.dilation.empty() ? 1 : step.dilation[dim]) + 1;
      const int64_t overhang = step.ceil_mode[0] != 0 ? smaller(step.stride[dim] - 1, span - 1 - padding) : 0;
      result.sizes[dim + 2] = windows_in(input, input.sizes[dim + 2] + (2 * padding + overhang - span), dim);
    }
    return result;
  }

  Value passed(const Value& first) const {
    const Step& step = *step_;
    Value result{step.output_range.empty() ? Dtype::float32 : Dtype::uint8, first.sizes};
    for (size_t i = 1; i < step.inputs.size(); ++i) {
      const Value& input = image(values_[step.inputs[i]]);
      require_like("each input", input, {input.dtype, with_channels(image(first), input.sizes[1]).sizes});
      result.sizes[1] = result.sizes[1] + input.sizes[1];
      require(Traits::known(result.sizes[1]).value_or(0) <= INT32_MAX, "the inputs have too many channels");
    }
    require(step.gate.empty() || step.scale.empty(), "it has both a gate and a scale");
    for (const int64_t gate : step.gate)
      require_like("gate", values_[gate], {Dtype::float32, {flat_image(result).sizes[0], result.sizes[1], 1, 1}});
    const bool quantized = !step.ranges.empty() || !step.output_range.empty();
    for (const int64_t residual : step.residual)
      require_like("residual", values_[residual], {quantized ? Dtype::uint8 : Dtype::float32, result.sizes});
    check_terms(result.channels());
    check_ranges();
    return result;
  }

  Value normalized(const Value& input) const {
    check_terms(input.channels());
    for (const int64_t residual : step_->residual) require_like("residual", values_[residual], input);
    for (const int64_t groups : step_->groups)
      require(Traits::equal(image(input).channels() % groups, 0), "groups must divide the channels of ", input);
    return input;
  }

  // As batch, heads, tokens and depth. Rows hold their heads side by side.
  std::vector<Size> by_heads(const Value& value, int64_t heads) const {
    const auto& sizes = value.sizes;
    require(
        sizes.size() == 4 ? Traits::equal(sizes[1], heads) : sizes.size() == 3 && Traits::equal(sizes[2] % heads, 0),
        "input of ", value, " does not have ", heads, " heads");
    return sizes.size() == 4 ? sizes : std::vector<Size>{sizes[0], heads, sizes[1], sizes[2] / heads};
  }

  Value attended(const Value& query, const Value& key, const Value& value) const {
    const Numbers& heads = step_->heads;
    require(heads[0] % heads[1] == 0 && heads[0] % heads[2] == 0,
            "the heads of key and value must divide those of query");
    const auto q = by_heads(query, heads[0]);
    const auto k = by_heads(key, heads[1]);
    const auto v = by_heads(value, heads[2]);
    const auto has_batch = [&](const std::vector<Size>& sizes) {
      return is_one(sizes[0]) || Traits::equal(sizes[0], q[0]);
    };
    require(has_batch(k) && has_batch(v) && Traits::equal(k[3], q[3]) && Traits::equal(k[2], v[2]), "query ", query,
            ", key ", key, " and value ", value, " do not fit each other");
    for (const int64_t index : step_->mask) {
      const Value scores{Dtype::float32, {q[0], q[1], q[2], k[2]}};
      require(values_[index].dtype == Dtype::float32 || values_[index].dtype == Dtype::boolean,
              "mask must have dtype float32 or bool");
      require_like("the broadcast mask", broadcast(scores, values_[index]), scores);
    }
    return {Dtype::float32, {q[0], q[2], v[3] * heads[0]}};
  }

  Value broadcast(const Value& a, const Value& b) const {
    const bool a_is_longer = a.sizes.size() >= b.sizes.size();
    Value result{Dtype::float32, a_is_longer ? a.sizes : b.sizes};
    const auto& shorter = a_is_longer ? b.sizes : a.sizes;
    for (size_t dim = 0; dim < shorter.size(); ++dim) {
      Size& size = result.sizes[result.sizes.size() - shorter.size() + dim];
      if (is_one(size)) size = shorter[dim];
      require(is_one(shorter[dim]) || Traits::equal(size, shorter[dim]), a, " and ", b, " do not broadcast");
    }
    return result;
  }

  Value resized(Value value) const {
    constexpr int64_t kUnit = 64;  // of a factor, so that sizes stay integers
    const Step& step = *step_;
    require(
        step.size.size() + step.factor.size() + 2 == value.sizes.size() && (step.size.empty() || step.factor.empty()),
        "it needs one size, or one factor, for each dimension of ", value);
    require(step.linear[0] != 0 || step.align_corners[0] == 0, "only a linear one aligns corners");
    for (size_t dim = 2; dim < value.sizes.size(); ++dim) {
      Size& size = value.sizes[dim];
      require(Traits::at_least(size, 1) && Traits::known(size).value_or(0) <= INT32_MAX,
              "a size must be positive and below 2^31");
      const double units = step.size.empty() ? step.factor[dim - 2] * kUnit : 1;
      require(units >= 1 && units <= INT32_MAX && units == std::floor(units), "a factor must be a multiple of 1/",
              kUnit);
      const auto whole = static_cast<int64_t>(units);
      size = !step.size.empty()   ? Size(step.size[dim - 2])
             : whole % kUnit == 0 ? size * (whole / kUnit)
                                  : size * whole / kUnit;
      require(Traits::at_least(size, 1) && Traits::known(size).value_or(0) <= INT32_MAX,
              "a size must be positive and below 2^31");
    }
    return value;
  }

  Value gathered(const Value& input, const Value& places) const {
    require(input.dtype == Dtype::float32, "it cannot take ", input);
    require_like("the second input", places, {Dtype::int32, with_channels(places, 1).sizes});
    return {Dtype::float32, with_channels(places, input.channels()).sizes};
  }

  Value shuffled(const Value& input, int64_t factor) const {
    const auto& sizes = input.sizes;
    require(Traits::at_least(sizes[1], factor * factor) && Traits::equal(sizes[1] % (factor * factor), 0),
            "the square of its size must divide the channels of ", input);
    return {Dtype::float32, {sizes[0], sizes[1] / (factor * factor), sizes[2] * factor, sizes[3] * factor}};
  }

  const Program& program_;
  const std::vector<Shape<int64_t>>& weights_;
  const Step* step_ = nullptr;
  std::vector<Value> values_;
};

}  // namespace torch_ext::engine
