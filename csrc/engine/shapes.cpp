#include "engine/shapes.h"

#include <utility>

#include "engine/program.h"

namespace torch_ext::engine {
namespace {

bool are_alike(const Shape& a, const Shape& b) {
  return a.dtype == b.dtype && std::ranges::equal(a.sizes, b.sizes, [](Size x, Size y) { return equal(x, y); });
}

}  // namespace

Size elements_of(const Sizes& sizes, int64_t begin, int64_t end) {
  Size product = 1;
  for (int64_t dim = begin; dim < smaller(end, sizes.size()); ++dim) product = product * sizes[dim];
  return product;
}

Shapes::Shapes(const Program& program, const Signature& signature) : program_(program), sizes_(signature.sizes) {
  require(std::ssize(signature.inputs) == program.inputs && std::ssize(signature.constants) == program.constants &&
              std::ssize(sizes_) == program.sizes,
          "the program takes ", program.inputs, " inputs, ", program.constants, " weights and ", program.sizes,
          " sizes, got ", std::ssize(signature.inputs), ", ", std::ssize(signature.constants), " and ",
          std::ssize(sizes_));
  shapes_.reserve(program.values.size());
  for (Value value = 0; value < std::ssize(program.values); ++value) shapes_.push_back(shape_of(value, signature));
  check_inputs_and_outputs(signature);
}

Values Shapes::resize(const Signature& signature) {
  const std::vector<Size> old_sizes = std::exchange(sizes_, signature.sizes);
  std::vector<uint8_t> is_reached(shapes_.size());
  for (const Value value : program_.input_values) is_reached[value] = 1;
  for (const Value value : program_.size_values) is_reached[value] = 1;
  Values changed;
  for (Value value = 0; value < std::ssize(shapes_); ++value) {
    if (is_reached[value] == 0) continue;
    const Program::Source& source = program_.values[value];
    const Shape shape = shape_of(value, signature);
    const bool is_same = source.origin == Origin::size ? equal(old_sizes[source.index], sizes_[source.index])
                                                       : are_alike(shape, shapes_[value]);
    if (is_same) continue;
    shapes_[changed.emplace_back(value)] = shape;
    for (const auto* nodes : {&source.readers, &source.size_readers}) {
      for (const Operator* node : *nodes) std::fill_n(is_reached.begin() + node->result, node->results(), 1);
    }
  }
  check_inputs_and_outputs(signature);
  return changed;
}

void Shapes::check_inputs_and_outputs(const Signature& signature) {
  current_ = nullptr;
  for (const int64_t index : program_.padded_inputs) {
    const Shape& input = signature.inputs[index];
    require(input.dtype == Dtype::int64 && input.rank() == 1, "a padded input must be an int64 vector, got ", input);
  }
  for (const Program::Output& output : program_.outputs) {
    require(output.order.empty() || output.order.size() == shapes_[output.value].rank(),
            "an output's order does not have the dimensions of ", shapes_[output.value]);
  }
}

Shape Shapes::shape_of(Value value, const Signature& signature) {
  constexpr double kMostElements = 0x1p44;
  const Program::Source& source = program_.values[current_value_ = value];
  current_ = source.producer;
  const Shape shape = source.origin == Origin::computed   ? current_->infer(*this)
                      : source.origin == Origin::input    ? signature.inputs[source.index]
                      : source.origin == Origin::constant ? signature.constants[source.index]
                                                          : Shape{Dtype::int64, {}};
  require(shape.dtype != Dtype::other,
          "tensors must have dtype float32, bfloat16, float16, int64, int32, int8, uint8 or bool, got ", shape);
  double elements = 1;
  for (const Size& size : shape.sizes) elements *= static_cast<double>(larger(1, size.known().value_or(1)));
  require(elements <= kMostElements, "a value of ", shape, " is too large; the limit is 2^44 elements");
  return shape;
}

Size Shapes::operator[](const SizeField& field) const {
  if (field.value == kNone) return field.number;
  const Program::Source& source = program_.values[field.value];
  if (source.origin == Origin::size) return sizes_[source.index];
  return shapes_[field.value].sizes[axis_of(shapes_[field.value], field.number)];
}

int64_t Shapes::result_index() const { return current_value_ - current_->result; }

void Shapes::require_like(const char* what, const Shape& given, const Shape& wanted) const {
  require(are_alike(given, wanted), what, " must be ", wanted, ", got ", given);
}

const Shape& Shapes::require_floats(Value value) const {
  require(shapes_[value].dtype == Dtype::float32, "it takes float32, got ", shapes_[value]);
  return shapes_[value];
}

void Shapes::require_vector(const char* what, Value optional, Size length) const {
  if (optional != kNone) require_like(what, shapes_[optional], {Dtype::float32, {length}});
}

int64_t Shapes::axis_of(const Shape& shape, int64_t axis) const {
  require(axis >= -shape.rank() && axis < shape.rank(), "axis ", axis, " lies outside ", shape);
  return axis < 0 ? axis + shape.rank() : axis;
}

Sizes Shapes::broadcast(const Sizes& a, const Sizes& b) const {
  if (a.size() < b.size()) return broadcast(b, a);
  Sizes result = a;
  for (int64_t dim = 0; dim < b.size(); ++dim) {
    Size& size = result[a.size() - b.size() + dim];
    if (size.known() == 1) size = b[dim];
    require(b[dim].known() == 1 || equal(size, b[dim]), "sizes ", a, " and ", b, " do not broadcast");
  }
  return result;
}

std::string Shapes::text_of(const Sizes& sizes) {
  std::string text = "[";
  for (const Size& size : sizes) text.append(text.size() > 1 ? ", " : "").append(size.describe());
  return text + "]";
}

void Shapes::fail(std::initializer_list<std::string> parts) const {
  std::string message;
  if (current_ != nullptr) message = current_->kind + (current_->name.empty() ? "" : " " + current_->name) + ": ";
  for (const std::string& part : parts) message += part;
  throw std::invalid_argument(message);
}

}  // namespace torch_ext::engine
