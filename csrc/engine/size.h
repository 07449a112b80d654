// The size of a dimension: a number for a plan, and a symbolic size where PyTorch only traces. Shape rules serve both.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

namespace torch_ext::engine {

class Size;

// A tracer's table of symbolic sizes.
class Symbols {
 public:
  enum class Operation : uint8_t { add, subtract, multiply, floor_divide, remainder, min, max };
  // The first two are assumed where they can be, and the last is decided by the example.
  enum class Question : uint8_t { is_equal, is_at_least, is_less };

  virtual ~Symbols() = default;
  virtual Size apply(Operation operation, Size a, Size b) = 0;
  virtual bool answer(Question question, Size a, Size b) = 0;
  virtual std::string describe(Size size) = 0;
};

class Size {
  using Operation = Symbols::Operation;
  using Question = Symbols::Question;

 public:
  Size(int64_t number = 0) : number_(number) {}
  Size(Symbols* symbols, int64_t index) : number_(index), symbols_(symbols) {}

  std::optional<int64_t> known() const { return symbols_ == nullptr ? std::optional(number_) : std::nullopt; }
  int64_t number() const { return number_; }  // or else its index among the symbols
  std::string describe() const { return symbols_ == nullptr ? std::to_string(number_) : symbols_->describe(*this); }

  friend Size operator+(Size a, Size b) {
    return apply(Operation::add, a, b, [](auto x, auto y, auto* to) { return __builtin_add_overflow(x, y, to); });
  }
  friend Size operator-(Size a, Size b) {
    return apply(Operation::subtract, a, b, [](auto x, auto y, auto* to) { return __builtin_sub_overflow(x, y, to); });
  }
  friend Size operator*(Size a, Size b) {
    return apply(Operation::multiply, a, b, [](auto x, auto y, auto* to) { return __builtin_mul_overflow(x, y, to); });
  }

  // These two take an `a` that is not negative, and a positive `b`.
  friend Size operator/(Size a, Size b) {
    return table(a, b) != nullptr ? table(a, b)->apply(Operation::floor_divide, a, b) : a.number_ / b.number_;
  }
  friend Size operator%(Size a, Size b) {
    return table(a, b) != nullptr ? table(a, b)->apply(Operation::remainder, a, b) : a.number_ % b.number_;
  }

  friend Size min(Size a, Size b) {
    return table(a, b) != nullptr ? table(a, b)->apply(Operation::min, a, b) : a.number_ < b.number_ ? a : b;
  }
  friend Size max(Size a, Size b) {
    return table(a, b) != nullptr ? table(a, b)->apply(Operation::max, a, b) : a.number_ < b.number_ ? b : a;
  }

  friend bool equal(Size a, Size b) {
    return table(a, b) != nullptr ? table(a, b)->answer(Question::is_equal, a, b) : a.number_ == b.number_;
  }
  friend bool at_least(Size a, Size b) {
    return table(a, b) != nullptr ? table(a, b)->answer(Question::is_at_least, a, b) : a.number_ >= b.number_;
  }
  friend bool is_less(Size a, Size b) {
    return table(a, b) != nullptr ? table(a, b)->answer(Question::is_less, a, b) : a.number_ < b.number_;
  }

 private:
  static Symbols* table(Size a, Size b) { return a.symbols_ != nullptr ? a.symbols_ : b.symbols_; }

  static Size apply(Operation operation, Size a, Size b, auto overflows) {
    if (table(a, b) != nullptr) return table(a, b)->apply(operation, a, b);
    int64_t result = 0;
    if (overflows(a.number_, b.number_, &result)) throw std::invalid_argument("a size overflows 64 bits");
    return result;
  }

  int64_t number_;
  Symbols* symbols_ = nullptr;
};

}  // namespace torch_ext::engine
