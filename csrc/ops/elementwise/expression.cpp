#include "ops/elementwise/expression.h"

#include <stdexcept>

#include "base/memory.h"
#include "ops/half_floats.h"
#include "ops/tiles.h"

namespace torch_ext {
namespace {

constexpr int64_t kTileElements = 1024;  // a few such tiles stay in L1
constexpr int64_t kFewestColumns = 5;    // shorter rows, such as points and boxes, are faster gathered into columns
constexpr double kOperationsPerElement = 0.2;  // for each instruction

// Of a tile: in an operand's own memory, in a register, or a number.
struct Slot {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;  // 0 or 1

  template <class T>
  Strided<const T> as() const {
    return {static_cast<const T*>(data), row_stride, column_stride};
  }
};

template <class From, class To, class Convert>
void convert_tile(Strided<const From> from, Strided<To> to, Tile tile, Convert convert) {
  // NOLINTBEGIN(bugprone-signed-char-misuse): int8 is a number here
  for (int64_t row = 0; row < tile.rows; ++row) {
    const From* const source = from.data + row * from.row_stride;
    To* const target = to.data + row * to.row_stride;
    if (from.column_stride == 1 && to.column_stride == 1) {
      for (int64_t c = 0; c < tile.columns; ++c) target[c] = convert(source[c]);
    } else {
      for (int64_t c = 0; c < tile.columns; ++c) target[c * to.column_stride] = convert(source[c * from.column_stride]);
    }
  }
  // NOLINTEND(bugprone-signed-char-misuse)
}

template <class To, class Apply>
void combine_integers(const Slot* arguments, Strided<To> to, Tile tile, Apply apply) {
  const auto a = arguments[0].as<int64_t>();
  const auto b = arguments[1].as<int64_t>();
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t c = 0; c < tile.columns; ++c) {
      to.data[row * to.row_stride + c] = static_cast<To>(
          apply(a.data[row * a.row_stride + c * a.column_stride], b.data[row * b.row_stride + c * b.column_stride]));
    }
  }
}

int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) throw std::invalid_argument("ZeroDivisionError");
  return b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

// As x86 has it, for PyTorch leaves this to the CPU.
int64_t truncated(float value) { return std::abs(value) < 0x1p63F ? static_cast<int64_t>(value) : INT64_MIN; }

class ExpressionLayer final : public Layer {
 public:
  ExpressionLayer(const Context& context, std::vector<Instruction> instructions, const Dims& sizes,
                  const std::vector<ExpressionOperand>& operands)
      : context_(context), instructions_(std::move(instructions)), tiles_(tiles_of(sizes, operands)) {
    for (size_t i = 0; i < operands.size(); ++i) dtypes_[i] = operands[i].dtype;
    int64_t height = 0;
    for (const Instruction& each : instructions_) depth_ = larger(depth_, height += 1 - each.arity);
    const double work = static_cast<double>(product_of(sizes)) * static_cast<double>(instructions_.size());
    tasks = threads = smaller(tiles_.count(), context.threads.worth(work * kOperationsPerElement).count);
    algorithm = "elementwise";
  }

  void run(int64_t task, const Buffers& buffers) const override {
    const int64_t register_size = round_up(tiles_.largest().rows * tiles_.largest().columns, kCacheLine);
    // A result never takes an argument's register, since their lanes may differ in width.
    const Scratch<int64_t> memory((depth_ + 1) * register_size);
    const Scratch<int64_t*> registers(depth_ + 1);
    const Scratch<Slot> stack(depth_);
    for (int64_t i = 0; i <= depth_; ++i) registers[i] = &memory[i * register_size];
    const Range items = even_part(tiles_.count(), tasks, task);
    for (int64_t item = items.begin; item < items.end; ++item) {
      Tiles::Offsets offsets;
      const Tile tile = tiles_.find(item, offsets);
      void* const output = static_cast<std::byte*>(buffers.output) + offsets[0] * bytes_of(dtypes_[0]);
      int64_t height = 0;
      for (const Instruction& each : instructions_) {
        height -= each.arity;
        void* const spare = registers[depth_];
        if (each.kind == Instruction::Kind::operand) {
          const int64_t operand = each.integer + 1;
          const auto* data = static_cast<const std::byte*>(buffers.inputs[each.integer]);
          stack[height] = load(operand, data + offsets[operand] * bytes_of(dtypes_[operand]), spare, tile);
        } else if (&each == &instructions_.back() && is_stored_directly(each)) {
          call(each, &stack[height], {static_cast<float*>(output), tiles_.row_stride(0), 1}, tile);
        } else {
          stack[height] = compute(each, &stack[height], spare, tile);
        }
        std::swap(registers[height++], registers[depth_]);
      }
      if (!is_stored_directly(instructions_.back())) store(stack[0], output, tile);
    }
  }

 private:
  static Tiles tiles_of(const Dims& sizes, const std::vector<ExpressionOperand>& operands) {
    std::array<Dims, Tiles::kMostOperands> strides;
    std::ranges::transform(operands, strides.begin(), &ExpressionOperand::strides);
    return {sizes, std::span(strides).first(operands.size()), kTileElements, kFewestColumns};
  }

  bool is_stored_directly(const Instruction& last) const {
    return last.kind == Instruction::Kind::call && last.from != Lane::integer && dtypes_[0] == Dtype::float32 &&
           tiles_.column_stride(0) == 1;
  }

  Slot load(int64_t operand, const void* data, void* to, Tile tile) const {
    const Dtype dtype = dtypes_[operand];
    const Slot own{data, tiles_.row_stride(operand), tiles_.column_stride(operand)};
    if ((dtype == Dtype::float32 || dtype == Dtype::int64) && (own.column_stride == 0 || own.column_stride == 1))
      return own;
    tile = {own.row_stride == 0 ? 1 : tile.rows, own.column_stride == 0 ? 1 : tile.columns};
    const Strided<float> reals{static_cast<float*>(to), tile.columns, 1};
    const auto widen = [&]<class T>(T) {
      convert_tile<T, int64_t>(own.as<T>(), {static_cast<int64_t*>(to), tile.columns, 1}, tile, [](T x) { return x; });
    };
    if (is_floating(dtype))
      widen_matrix(context_, {data, dtype, own.row_stride, own.column_stride}, reals.data, tile.columns, tile.rows,
                   tile.columns);
    if (dtype == Dtype::boolean)
      convert_tile(own.as<uint8_t>(), reals, tile, [](uint8_t x) { return x != 0 ? 1.0F : 0.0F; });
    if (dtype == Dtype::int64) widen(int64_t{});
    if (dtype == Dtype::int32) widen(int32_t{});
    if (dtype == Dtype::int8) widen(int8_t{});
    if (dtype == Dtype::uint8) widen(uint8_t{});
    return {to, own.row_stride == 0 ? 0 : tile.columns, own.column_stride == 0 ? 0 : 1};
  }

  void store(const Slot& result, void* output, Tile tile) const {
    const auto to = [&]<class T>(T) {
      return Strided<T>{static_cast<T*>(output), tiles_.row_stride(0), tiles_.column_stride(0)};
    };
    const auto narrow = [&]<class T>(T) {
      convert_tile(result.as<int64_t>(), to(T{}), tile, [](int64_t x) { return static_cast<T>(x); });
    };
    switch (dtypes_[0]) {
      case Dtype::float32:
        return convert_tile(result.as<float>(), to(float{}), tile, [](float x) { return x; });
      case Dtype::bfloat16:
        return convert_tile(result.as<float>(), to(uint16_t{}), tile, [](float x) { return to_bfloat16(x); });
      case Dtype::float16:
        return convert_tile(result.as<float>(), to(uint16_t{}), tile, [](float x) { return to_float16(x); });
      case Dtype::boolean:
        return convert_tile(result.as<float>(), to(uint8_t{}), tile, [](float x) -> uint8_t { return x != 0 ? 1 : 0; });
      case Dtype::int64:
        return narrow(int64_t{});
      case Dtype::int32:
        return narrow(int32_t{});
      case Dtype::int8:
      case Dtype::uint8:
        return narrow(uint8_t{});
      case Dtype::other:
        return;
    }
  }

  // What all arguments broadcast is computed once.
  Slot compute(const Instruction& each, const Slot* arguments, void* to, Tile tile) const {
    if (each.kind == Instruction::Kind::number)
      return {each.to == Lane::integer ? static_cast<const void*>(&each.integer) : &each.real};
    const auto varies = [&](int64_t Slot::* stride) {
      return std::any_of(arguments, arguments + each.arity, [&](const Slot& slot) { return slot.*stride != 0; });
    };
    tile = {varies(&Slot::row_stride) ? tile.rows : 1, varies(&Slot::column_stride) ? tile.columns : 1};
    const Strided<float> reals{static_cast<float*>(to), tile.columns, 1};
    const Strided<int64_t> integers{static_cast<int64_t*>(to), tile.columns, 1};
    if (each.kind == Instruction::Kind::cast) {
      cast(each, arguments[0], reals, integers, tile);
    } else if (each.from == Lane::integer) {
      call_on_integers(each, arguments, reals, integers, tile);
    } else {
      call(each, arguments, reals, tile);
    }
    return {to, tile.rows == 1 ? 0 : tile.columns, tile.columns == 1 ? 0 : 1};
  }

  static void cast(const Instruction& each, const Slot& from, Strided<float> reals, Strided<int64_t> integers,
                   Tile tile) {
    const auto from_lanes = [&]<class T>(Strided<const T> lanes) {
      if (each.to == Lane::truth) return convert_tile(lanes, reals, tile, [](T x) { return x != 0 ? 1.0F : 0.0F; });
      if (each.to == Lane::real) return convert_tile(lanes, reals, tile, [](T x) { return static_cast<float>(x); });
      convert_tile(lanes, integers, tile, [](T x) {
        if constexpr (std::is_same_v<T, float>) {
          return truncated(x);
        } else {
          return x;
        }
      });
    };
    each.from == Lane::integer ? from_lanes(from.as<int64_t>()) : from_lanes(from.as<float>());
  }

  void call(const Instruction& each, const Slot* arguments, Strided<float> to, Tile tile) const {
    ElementwiseJob job{{}, each.function, each.activation, to.data, to.row_stride, tile.rows, tile.columns};
    for (int64_t i = 0; i < each.arity; ++i)
      job.operands[i] = {arguments[i].as<float>().data, arguments[i].row_stride, arguments[i].column_stride == 0};
    context_.rows().elementwise(job);
  }

  // Indices and masks are small beside the layers that read them, so plain loops will do.
  static void call_on_integers(const Instruction& each, const Slot* arguments, Strided<float> truths,
                               Strided<int64_t> integers, Tile tile) {
    const auto combine = [&](auto apply) { combine_integers(arguments, integers, tile, apply); };
    const auto compare = [&](auto apply) { combine_integers(arguments, truths, tile, apply); };
    if (each.kind == Instruction::Kind::floor_divide) return combine(floor_divide);
    if (each.kind == Instruction::Kind::remainder)
      return combine([](int64_t a, int64_t b) { return a - floor_divide(a, b) * b; });
    const Function function = each.function;
    if (function == Function::negate || function == Function::abs) {
      return convert_tile(arguments[0].as<int64_t>(), integers, tile,
                          [&](int64_t x) { return function == Function::negate || x < 0 ? -x : x; });
    }
    if (function == Function::add) return combine(std::plus());
    if (function == Function::subtract) return combine(std::minus());
    if (function == Function::multiply) return combine(std::multiplies());
    if (function == Function::maximum) return combine([](int64_t a, int64_t b) { return larger(a, b); });
    if (function == Function::minimum) return combine([](int64_t a, int64_t b) { return smaller(a, b); });
    if (function == Function::equal) return compare(std::equal_to());
    if (function == Function::not_equal) return compare(std::not_equal_to());
    if (function == Function::less) return compare(std::less());
    if (function == Function::less_equal) return compare(std::less_equal());
    const auto condition = arguments[0].as<float>();
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t c = 0; c < tile.columns; ++c) {
        const bool holds = condition.data[row * condition.row_stride + c * condition.column_stride] != 0;
        const auto chosen = arguments[holds ? 1 : 2].as<int64_t>();
        integers.data[row * integers.row_stride + c] = chosen.data[row * chosen.row_stride + c * chosen.column_stride];
      }
    }
  }

  const Context context_;
  const std::vector<Instruction> instructions_;
  const Tiles tiles_;
  std::array<Dtype, Tiles::kMostOperands> dtypes_{};
  int64_t depth_ = 0;  // of the stack
};

}  // namespace

Prepared prepare_expression(const Context& context, std::vector<Instruction> instructions, const Dims& sizes,
                            const std::vector<ExpressionOperand>& operands) {
  return std::make_unique<ExpressionLayer>(context, std::move(instructions), sizes, operands);
}

}  // namespace torch_ext
