// Checks a program against its tensors, and finds the shape of every value. `Size` is int64_t for a plan, and a
// symbolic size where PyTorch only traces.
#pragma once

#include <optional>
#include <sstream>
#include <stdexcept>

#include "base/arithmetic.h"
#include "engine/program.h"

namespace torch_ext::engine {

enum class Dtype : uint8_t { float32, uint8, int8, other };

// With four sizes it is an image: batch, channels, height, width. Otherwise it is rows, and the channels come last.
template <class Size>
struct Shape {
  Dtype dtype = Dtype::float32;
  std::vector<Size> sizes;

  bool is_image() const { return sizes.size() == 4; }
  const Size& channels() const { return is_image() ? sizes[1] : sizes.back(); }
};

template <class Size>
struct SizeTraits {
  static bool equal(Size a, Size b) { return a == b; }
  static bool at_least(Size a, int64_t b) { return a >= b; }
  static std::optional<int64_t> known(Size size) { return size; }
};

template <class Size>
std::ostream& operator<<(std::ostream& out, const Shape<Size>& shape) {
  constexpr const char* kNames[] = {"float32", "uint8", "int8", "another dtype"};
  out << kNames[static_cast<int>(shape.dtype)] << " [";
  for (size_t dim = 0; dim < shape.sizes.size(); ++dim) out << (dim == 0 ? "" : ", ") << shape.sizes[dim];
  return out << "]";
}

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
      require(value.dtype <= Dtype::uint8 && !value.sizes.empty(),
              "inputs must have dtype float32 or uint8, and a dimension, got ", value);
      double elements = 1;
      for (const Size& size : value.sizes) elements *= static_cast<double>(larger(1, Traits::known(size).value_or(1)));
      require(elements <= kMostElements, "a value of ", value, " is too large; the limit is 2^44 elements");
      values_.push_back(value);
    }
    return std::move(values_);
  }

 private:
  static constexpr double kMostElements = 0x1p44;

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
    switch (step.kind) {
      case Kind::conv:
      case Kind::int8_conv:
        return weighted(convolved(image(input), filter(4)));
      case Kind::linear:
      case Kind::int8_linear:
        return weighted(multiplied(input, filter(2)));
      case Kind::transposed_conv:
        return weighted(transposed(image(input), filter(4)));
      case Kind::max_pool:
      case Kind::avg_pool:
        return pooled(image(input));
      case Kind::mean:
        check_ranges();
        require(Traits::at_least(image(input).sizes[2], 1) && Traits::at_least(input.sizes[3], 1), "got no pixel");
        return {Dtype::float32, {input.sizes[0], input.sizes[1], 1, 1}};
      case Kind::pass:
        return passed(input);
      case Kind::interleave:
        require_like("each input", values_[step.inputs[1]], {Dtype::float32, image(input).sizes});
        require_like("each input", input, values_[step.inputs[1]]);
        return {Dtype::float32, {input.sizes[0], input.sizes[1] * 2, input.sizes[2], input.sizes[3]}};
      case Kind::slice:
        require(step.channels[0] <= step.channels[1] && Traits::at_least(image(input).sizes[1], step.channels[1]),
                "its channels lie outside ", input);
        return {input.dtype, {input.sizes[0], step.channels[1] - step.channels[0], input.sizes[2], input.sizes[3]}};
      case Kind::flatten:
        return {input.dtype, {image(input).sizes[0], input.sizes[1] * input.sizes[2] * input.sizes[3]}};
      case Kind::unflatten:
        require(input.sizes.size() == 2, "input must be 2-D, got ", input);
        return {input.dtype, {input.sizes[0], input.sizes[1], 1, 1}};
      default:
        return input;
    }
  }

  bool is_int8() const { return step_->kind == Kind::int8_conv || step_->kind == Kind::int8_linear; }

  const Value& image(const Value& value) const {
    require(value.is_image(), "input must be 4-D (batch, channels, height, width), got ", value);
    return value;
  }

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

  // One for each operand of bytes. An average may do without.
  void check_ranges() const {
    int64_t bytes = 0;
    for (const int64_t operand : step_->operands()) bytes += values_[operand].dtype == Dtype::uint8 ? 1 : 0;
    const bool may_lack = step_->kind == Kind::avg_pool || step_->kind == Kind::mean;
    require(std::ssize(step_->ranges) == bytes || (may_lack && step_->ranges.empty()), "it has ", step_->ranges.size(),
            " ranges for ", bytes, " inputs of dtype uint8");
    check_vectors("a range", step_->ranges, 2);
    check_vectors("a range", step_->output_range, 2);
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
    require_like("input", input, {operands, input.sizes});
    const Value result{step_->output_range.empty() ? Dtype::float32 : Dtype::uint8, std::move(sizes)};
    for (const int64_t residual : step_->residual)
      require_like("residual", values_[residual], {operands, result.sizes});
    check_vectors("bias", step_->bias, result.channels());
    check_vectors("scale", step_->scale, result.channels());
    check_ranges();
    return result;
  }

  void require_channels(const Value& input, int64_t wanted) const {
    require(Traits::equal(input.channels(), wanted), "input has ", input.channels(), " channels, but weight takes ",
            wanted);
  }

  // `slack` is how far the first window can move.
  Size windows_in(const Value& input, const Size& slack, int dim) const {
    require(Traits::at_least(slack, 0), "input of ", input, " with its padding is smaller than the kernel");
    return slack / step_->stride[dim] + 1;
  }

  std::vector<Size> convolved(const Value& input, const std::vector<int64_t>& weight) const {
    const Step& step = *step_;
    require(weight[0] % step.groups[0] == 0, "groups must divide the ", weight[0], " output channels");
    require_channels(input, weight[1] * step.groups[0]);
    std::vector<Size> sizes{input.sizes[0], weight[0]};
    for (int dim = 0; dim < 2; ++dim) {
      require(weight[dim + 2] >= 1, "weight must have at least one tap in each dimension");
      const int64_t span = (weight[dim + 2] - 1) * step.dilation[dim] + 1;
      sizes.push_back(
          windows_in(input, input.sizes[dim + 2] + (step.padding[dim] + step.padding[dim + 2] - span), dim));
    }
    return sizes;
  }

  std::vector<Size> multiplied(const Value& input, const std::vector<int64_t>& weight) const {
    require(!input.is_image(), "input must not be 4-D");
    require_channels(input, weight[1]);
    std::vector<Size> sizes = input.sizes;
    sizes.back() = weight[0];
    return sizes;
  }

  std::vector<Size> transposed(const Value& input, const std::vector<int64_t>& weight) const {
    const Step& step = *step_;
    require_channels(input, weight[0]);
    std::vector<Size> sizes{input.sizes[0], weight[1]};
    for (int dim = 0; dim < 2; ++dim) {
      const Size& size = input.sizes[dim + 2];
      require(Traits::known(size).value_or(0) <= INT32_MAX, "input of ", input, " is too large");
      require(weight[dim + 2] >= step.stride[dim], "the stride must not exceed the kernel");
      const int64_t margin = weight[dim + 2] + step.extra[dim] - step.padding[dim] - step.padding[dim + 2];
      sizes.push_back((size - 1) * step.stride[dim] + margin);
      require(Traits::at_least(sizes.back(), 1), "the padding leaves no output for input of ", input);
    }
    return sizes;
  }

  Value pooled(const Value& input) const {
    const Step& step = *step_;
    if (step.kind == Kind::avg_pool) check_ranges();
    Value result = input;
    for (int dim = 0; dim < 2; ++dim) {
      const int64_t padding = step.padding[dim];
      require(padding <= step.kernel[dim] / 2 && padding == step.padding[dim + 2],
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
      require_like("each input", input,
                   {input.dtype, {image(first).sizes[0], input.sizes[1], first.sizes[2], first.sizes[3]}});
      result.sizes[1] = result.sizes[1] + input.sizes[1];
      require(Traits::known(result.sizes[1]).value_or(0) <= INT32_MAX, "the inputs have too many channels");
    }
    require(step.gate.empty() || step.scale.empty(), "it has both a gate and a scale");
    for (const int64_t gate : step.gate)
      require_like("gate", values_[gate], {Dtype::float32, {image(result).sizes[0], result.sizes[1], 1, 1}});
    const bool quantized = !step.ranges.empty() || !step.output_range.empty();
    for (const int64_t residual : step.residual)
      require_like("residual", values_[residual], {quantized ? Dtype::uint8 : Dtype::float32, result.sizes});
    check_vectors("scale", step.scale, result.channels());
    check_vectors("bias", step.bias, result.channels());
    check_ranges();
    return result;
  }

  const Program& program_;
  const std::vector<Shape<int64_t>>& weights_;
  const Step* step_ = nullptr;
  std::vector<Value> values_;
};

}  // namespace torch_ext::engine
