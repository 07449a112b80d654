// An expression in postfix order, on operands that broadcast. docs/programs.md lists its functions.
#include "engine/planner.h"
#include "ops/elementwise/expression.h"
#include "ops/tiles.h"

namespace torch_ext::engine {
namespace {

using Kind = Instruction::Kind;

// Which lanes the last arguments may be in.
enum class Takes : uint8_t { reals, integers, numbers, anything };

struct Word {
  std::string_view name;
  int64_t arity;
  Takes takes;
  Function function = Function::activation;
  std::optional<Lane> gives = std::nullopt;  // if not its arguments' lane
  Kind kind = Kind::call;
};
constexpr Word kWords[] = {
    {"real", 1, Takes::anything, {}, Lane::real, Kind::cast},
    {"integer", 1, Takes::anything, {}, Lane::integer, Kind::cast},
    {"truth", 1, Takes::anything, {}, Lane::truth, Kind::cast},
    {"negate", 1, Takes::numbers, Function::negate},
    {"abs", 1, Takes::numbers, Function::abs},
    {"exp", 1, Takes::reals, Function::exp},
    {"log", 1, Takes::reals, Function::log},
    {"sqrt", 1, Takes::reals, Function::sqrt},
    {"sin", 1, Takes::reals, Function::sin},
    {"cos", 1, Takes::reals, Function::cos},
    {"erf", 1, Takes::reals, Function::erf},
    {"floor", 1, Takes::reals, Function::floor},
    {"round", 1, Takes::reals, Function::round},
    {"add", 2, Takes::numbers, Function::add},
    {"subtract", 2, Takes::numbers, Function::subtract},
    {"multiply", 2, Takes::anything, Function::multiply},
    {"divide", 2, Takes::reals, Function::divide},
    {"floor_divide", 2, Takes::integers, {}, std::nullopt, Kind::floor_divide},
    {"remainder", 2, Takes::integers, {}, std::nullopt, Kind::remainder},
    {"maximum", 2, Takes::anything, Function::maximum},
    {"minimum", 2, Takes::anything, Function::minimum},
    {"power", 2, Takes::reals, Function::power},
    {"equal", 2, Takes::anything, Function::equal, Lane::truth},
    {"not_equal", 2, Takes::anything, Function::not_equal, Lane::truth},
    {"less", 2, Takes::anything, Function::less, Lane::truth},
    {"less_equal", 2, Takes::anything, Function::less_equal, Lane::truth},
    {"where", 3, Takes::anything, Function::where},
};
constexpr Word kActivation{"activation", 1, Takes::reals};

class Elementwise final : public Operator {
 public:
  explicit Elementwise(Fields& fields) : dtype_(fields.dtype()) {
    int64_t height = 0;
    for (const std::string_view word : fields.required_words("expression")) {
      tokens_.push_back(read_token(fields, word));
      height -= tokens_.back().instruction.arity;
      if (height < 0 || height >= kDeepest) fields.fail("its expression lacks an argument, or is too deep");
      ++height;
    }
    if (height != 1) fields.fail("its expression must give one result");
    if (std::ssize(tensors_) >= Tiles::kMostOperands) fields.fail("its expression has more than 8 tensors");
  }

  Shape infer(const Shapes& shapes) const override {
    const Lane lane = type_check([&](Value value) { return shapes[value].dtype; },
                                 [&](const Token& token, const Instruction&, bool fits) {
                                   shapes.require(fits, token.word != nullptr ? token.word->name : "",
                                                  " cannot take arguments of these dtypes");
                                 });
    shapes.require(lane == lane_of(dtype_), "its expression does not give ", name_of(dtype_));
    Shape own{dtype_, {}};
    for (const Value value : tensors_) own.sizes = shapes.broadcast(own.sizes, shapes[value].sizes);
    return own;
  }

  // It lies as a whole operand does, and best as one that a kernel has made.
  Dims strides(const Planner& planner, Value own) const override {
    Value model = kNone;
    for (const Value value : tensors_) {
      const Tensor& tensor = planner[value];
      const bool is_whole = tensor.sizes == planner[own].sizes && std::ranges::count(tensor.strides, 0) == 0;
      if (is_whole && (model == kNone || planner.source(model).origin != Origin::computed)) model = value;
    }
    return model == kNone ? Operator::strides(planner, own) : planner.strides_in(own, planner[model].order());
  }

  void prepare(Planner& planner) const override {
    std::vector<Instruction> instructions;
    instructions.reserve(tokens_.size());
    type_check([&](Value value) { return planner[value].dtype; },
               [&](const Token& token, Instruction typed, bool) {
                 if (token.value != kNone && typed.kind == Kind::number)
                   typed.integer = planner.number({0, token.value});
                 instructions.push_back(typed);
               });
    Stage stage;
    std::vector<ExpressionOperand> all(tensors_.size() + 1);
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const Tensor& tensor = planner.read(tensors_[i]);
      all[i + 1] = {tensor.dtype, tensor.broadcast_strides(planner[result].rank())};
      stage.inputs.push_back(tensor.address);
    }
    const Tensor& own = planner.write(result);
    all[0] = {dtype_, own.strides};
    stage.output = own.address;
    stage.layer = prepare_expression(planner.context(), std::move(instructions), own.sizes, all);
    planner.add(std::move(stage));
  }

 private:
  static constexpr int64_t kDeepest = 16;  // of the stack

  struct Token {
    Instruction instruction;
    const Word* word = nullptr;
    Value value = kNone;
  };

  Token read_token(Fields& fields, std::string_view text) {
    if (text.starts_with('%')) {
      const Value value = fields.value(text);
      if (fields.is_size(value)) return {{.to = Lane::integer}, nullptr, value};
      if (std::ranges::count(tensors_, value) == 0) tensors_.push_back(value);
      return {
          {.kind = Kind::operand, .integer = std::ranges::find(tensors_, value) - tensors_.begin()}, nullptr, value};
    }
    if (text.find(':') != std::string_view::npos)
      return {{.kind = Kind::call, .arity = 1, .activation = fields.activation(split(text, ':'))}, &kActivation};
    if (const Word* word = std::ranges::find(kWords, text, &Word::name); word != std::end(kWords))
      return {{.kind = word->kind, .arity = word->arity, .function = word->function}, word};
    if (text.find_first_not_of("-0123456789") == std::string_view::npos)
      return {{.to = Lane::integer, .integer = fields.number<int64_t>(text)}};
    return {{.real = static_cast<float>(fields.number<double>(text))}};
  }

  // Calls visit(token, its instruction with lanes, whether it takes them). Returns the lane of the result.
  Lane type_check(auto dtype_of, auto visit) const {
    std::array<Lane, kDeepest> stack{};
    int64_t height = 0;
    for (const Token& token : tokens_) {
      Instruction typed = token.instruction;
      bool fits = true;
      if (typed.kind == Kind::operand) typed.to = lane_of(dtype_of(token.value));
      if (const Word* word = token.word) {
        typed.from = stack[height - 1];
        typed.to = word->gives.value_or(typed.from);
        fits = word->takes == Takes::anything || (typed.from == Lane::real && word->takes != Takes::integers) ||
               (typed.from == Lane::integer && word->takes != Takes::reals);
        fits &= (word->arity < 2 || stack[height - 2] == typed.from) &&
                (word->arity < 3 || stack[height - 3] == Lane::truth);
      }
      visit(token, typed, fits);
      height -= typed.arity;
      stack[height++] = typed.to;
    }
    return stack[0];
  }

  const Dtype dtype_;
  std::vector<Token> tokens_;
  Values tensors_;
};

const Registration<Elementwise> kElementwise("elementwise");

}  // namespace
}  // namespace torch_ext::engine
