#include "engine/shapes.h"

#include "engine/program.h"

namespace torch_ext::engine {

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
  for (const Program::Source& source : program.values) {
    current_ = source.producer;
    if (source.origin == Origin::input) add(signature.inputs[source.index]);
    if (source.origin == Origin::constant) add(signature.constants[source.index]);
    if (source.origin == Origin::size) add({Dtype::int64, {}});
    if (source.origin == Origin::computed) add(current_->infer(*this));
  }
  current_ = nullptr;
  for (const int64_t index : program.padded_inputs) {
    const Shape& input = signature.inputs[index];
    require(input.dtype == Dtype::int64 && input.rank() == 1, "a padded input must be an int64 vector, got ", input);
  }
  for (const Program::Output& output : program.outputs) {
    require(output.order.empty() || output.order.size() == shapes_[output.value].rank(),
            "an output's order does not have the dimensions of ", shapes_[output.value]);
  }
}

void Shapes::add(const Shape& shape) {
  constexpr double kMostElements = 0x1p44;
  require(shape.dtype != Dtype::other,
          "tensors must have dtype float32, bfloat16, float16, int64, int32, int8, uint8 or bool, got ", shape);
  double elements = 1;
  for (const Size& size : shape.sizes) elements *= static_cast<double>(larger(1, size.known().value_or(1)));
  require(elements <= kMostElements, "a value of ", shape, " is too large; the limit is 2^44 elements");
  shapes_.push_back(shape);
}

Size Shapes::operator[](const SizeField& field) const {
  if (field.value == kNone) return field.number;
  const Program::Source& source = program_.values[field.value];
  if (source.origin == Origin::size) return sizes_[source.index];
  return shapes_[field.value].sizes[axis_of(shapes_[field.value], field.number)];
}

int64_t Shapes::result_index() const { return std::ssize(shapes_) - current_->result; }

void Shapes::require_like(const char* what, const Shape& given, const Shape& wanted) const {
  const bool same = given.dtype == wanted.dtype &&
                    std::ranges::equal(given.sizes, wanted.sizes, [](Size a, Size b) { return equal(a, b); });
  require(same, what, " must be ", wanted, ", got ", given);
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
