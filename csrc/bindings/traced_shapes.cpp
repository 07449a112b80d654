#include "bindings/traced_shapes.h"

#include <ATen/ops/empty_permuted.h>

#include "bindings/plan_cache.h"

namespace torch_ext {
namespace {

using engine::Size;

class TracedSizes final : public engine::Symbols {
 public:
  Size size_of(const c10::SymInt& size) {
    if (const auto known = size.maybe_as_int()) return *known;
    table_.push_back(size);
    return {this, std::ssize(table_) - 1};
  }

  c10::SymInt symbol_of(Size size) const { return size.known() ? c10::SymInt(size.number()) : table_[size.number()]; }

  Size apply(Operation operation, Size a, Size b) override {
    const c10::SymInt x = symbol_of(a);
    const c10::SymInt y = symbol_of(b);
    switch (operation) {
      case Operation::add:
        return size_of(x + y);
      case Operation::subtract:
        return size_of(x - y);
      case Operation::multiply:
        return size_of(x * y);
      case Operation::floor_divide:
        return size_of(x / y);
      case Operation::remainder:
        return size_of(x % y);
      // Later questions are about plain sizes if the choice is made now, as PyTorch's own slice makes it.
      case Operation::min:
        return answer(Question::is_less, b, a) ? b : a;
      case Operation::max:
        return answer(Question::is_less, a, b) ? b : a;
    }
    return {};
  }

  bool answer(Question question, Size a, Size b) override {
    const c10::SymInt x = symbol_of(a);
    const c10::SymInt y = symbol_of(b);
    if (question == Question::is_less) return x.sym_lt(y).guard_bool(__FILE__, __LINE__);
    return (question == Question::is_equal ? x.sym_eq(y) : x.sym_ge(y)).expect_true(__FILE__, __LINE__);
  }

  std::string describe(Size size) override { return c10::str(symbol_of(size)); }

 private:
  std::vector<c10::SymInt> table_;
};

}  // namespace

std::vector<Tensor> trace_program(std::string_view text, at::TensorList inputs, at::TensorList weights,
                                  c10::SymIntArrayRef sizes) {
  TracedSizes symbols;
  engine::Signature signature;
  engine::Numbers ranks;
  for (const Tensor& input : inputs) {
    engine::Shape& shape = signature.inputs.emplace_back(engine::Shape{dtype_of(input), {}});
    for (const c10::SymInt& size : input.sym_sizes()) shape.sizes.push_back(symbols.size_of(size));
    ranks.push_back(input.dim());
  }
  for (const Tensor& weight : weights) {
    engine::Shape& shape = signature.constants.emplace_back(engine::Shape{dtype_of(weight), {}});
    for (const c10::SymInt& size : weight.sym_sizes()) shape.sizes.push_back(size.guard_int(__FILE__, __LINE__));
  }
  for (const c10::SymInt& size : sizes) signature.sizes.push_back(symbols.size_of(size));
  const engine::Program program = engine::read_program(text, ranks);
  const engine::Shapes shapes(program, signature);
  std::vector<Tensor> outputs;
  for (const auto& [value, given_order, appends_to, overwrites] : program.outputs) {
    SymSizes own;
    for (const Size size : shapes[value].sizes) own.push_back(symbols.symbol_of(size));
    const Dims order = given_order.empty() ? engine::contiguous_order(shapes[value].rank()) : given_order;
    outputs.push_back(at::empty_permuted_symint(own, {order.begin(), order.end()},
                                                inputs[0].options().dtype(scalar_type_of(shapes[value].dtype))));
  }
  return outputs;
}

}  // namespace torch_ext
