// Checks a program against its tensors, and finds the shape of every value.
#pragma once

#include <span>

#include "base/dims.h"
#include "engine/fields.h"
#include "engine/size.h"

namespace torch_ext::engine {

class Operator;
struct Program;

using Sizes = PerDimension<Size>;

// One of a call's sizes is an int64 with no dimension.
struct Shape {
  Dtype dtype = Dtype::float32;
  Sizes sizes;

  int64_t rank() const { return sizes.size(); }
};

Size elements_of(const Sizes& sizes, int64_t begin = 0, int64_t end = kLargestRank);

// What a program is called with.
struct Signature {
  std::vector<Shape> inputs, constants;
  std::vector<Size> sizes;
};

class Shapes {
 public:
  // Throws std::invalid_argument, or std::out_of_range for an index.
  Shapes(const Program& program, const Signature& signature);

  // For other inputs and sizes, which are as many. Only the rules that they reach run. Returns what has changed.
  Values resize(const Signature& signature);

  const Shape& operator[](Value value) const { return shapes_[value]; }
  Size operator[](const SizeField& field) const;

  // The rest is for shape rules.

  int64_t result_index() const;

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) [[unlikely]]
      fail({text_of(parts)...});
  }
  void require_like(const char* what, const Shape& given, const Shape& wanted) const;
  const Shape& require_floats(Value value) const;
  void require_vector(const char* what, Value optional, Size length) const;  // of float32

  // A negative one counts from the end.
  int64_t axis_of(const Shape& shape, int64_t axis) const;

  Sizes broadcast(const Sizes& a, const Sizes& b) const;

 private:
  static std::string text_of(std::string_view text) { return std::string(text); }
  static std::string text_of(int64_t number) { return std::to_string(number); }
  static std::string text_of(Size size) { return size.describe(); }
  static std::string text_of(const Sizes& sizes);
  static std::string text_of(const Shape& shape) { return text_of(name_of(shape.dtype)) + " " + text_of(shape.sizes); }

  [[noreturn]] void fail(std::initializer_list<std::string> parts) const;
  Shape shape_of(Value value, const Signature& signature);
  void check_inputs_and_outputs(const Signature& signature);

  const Program& program_;
  std::vector<Size> sizes_;
  std::vector<Shape> shapes_;
  const Operator* current_ = nullptr;
  Value current_value_ = kNone;
};

}  // namespace torch_ext::engine
