// One line of a program, from which an operator takes its fields. Each getter throws std::invalid_argument.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "kernels/formats.h"

namespace torch_ext::engine {

using Value = int64_t;  // counted through the program
inline constexpr Value kNone = -1;

using Values = std::vector<Value>;
using Numbers = std::vector<int64_t>;
using Words = std::vector<std::string_view>;

enum class Origin : uint8_t { input, constant, size, computed };

// A number in the text, one of a call's sizes, or the size of a tensor's dimension.
struct SizeField {
  int64_t number = 0;  // or else that dimension
  Value value = kNone;
};

Words split(std::string_view text, char separator);

// A damaged file may hold any bytes, and an error must be valid text.
std::string quoted(std::string_view text);

class Fields {
 public:
  static constexpr int64_t kLargestNumber = INT32_MAX;  // so that products of two fit int64

  // `origins` are those of the values before this line.
  Fields(std::string_view line, int64_t line_number, const std::vector<Origin>& origins);

  std::string_view kind() const { return kind_; }
  bool has(std::string_view name) const;
  [[noreturn]] void fail(const std::string& why) const;

  // A field may be taken once. Lists are empty, and single values kNone, if an optional field is absent.
  Words words(std::string_view name);
  Words required_words(std::string_view name, int64_t count = kAnyCount);
  Value tensor(std::string_view name) { return tensors(name, 1)[0]; }
  Value optional_tensor(std::string_view name) { return has(name) ? tensor(name) : kNone; }
  Values tensors(std::string_view name, int64_t count = kAnyCount);
  Value constant(std::string_view name) { return constants(name, 1)[0]; }
  Value optional_constant(std::string_view name) { return has(name) ? constant(name) : kNone; }
  Values constants(std::string_view name, int64_t count = kAnyCount);
  Numbers integers(std::string_view name, int64_t least);
  int64_t integer(std::string_view name, int64_t least, std::optional<int64_t> otherwise = std::nullopt);
  int64_t axis(std::optional<int64_t> otherwise = std::nullopt) { return integer("axis", -kLargestNumber, otherwise); }
  bool flag(std::string_view name) { return integer(name, 0, 0) != 0; }
  double real(std::string_view name) { return number<double>(required_words(name, 1)[0]); }
  std::vector<SizeField> sizes(std::string_view name);
  std::optional<SizeField> optional_size(std::string_view name);
  Activation activation();
  Dtype dtype();

  // The place among `choices` of the field's one word.
  int64_t choice(std::string_view name, std::initializer_list<std::string_view> choices);

  template <class T>
  T number(std::string_view word) const;
  Value value(std::string_view word);  // of any origin
  bool is_size(Value value) const { return origins_[value] == Origin::size; }
  Activation activation(const Words& words) const;

  // Fails if a field was not taken. Returns the values that were, in order.
  Values finish();
  const Values& measured() const { return measured_; }  // the values that its sizes name

 private:
  static constexpr int64_t kAnyCount = 0;

  Value earlier_value(std::string_view word) const;
  SizeField size(std::string_view word);

  std::string_view kind_;
  std::vector<std::pair<std::string_view, std::string_view>> fields_;
  int64_t line_number_;
  const std::vector<Origin>& origins_;
  Values operands_, measured_;
};

}  // namespace torch_ext::engine
