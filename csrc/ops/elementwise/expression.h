// Runs a short expression on broadcast operands. A tile takes each function in turn, inside L1.
#pragma once

#include <memory>
#include <vector>

#include "base/dims.h"
#include "base/dtype.h"
#include "ops/layer.h"

namespace torch_ext {

// What an expression computes in: float32, int64, or a truth value, which is a float32 of 0 or 1.
enum class Lane : uint8_t { real, integer, truth };

inline Lane lane_of(Dtype dtype) {
  return is_floating(dtype) ? Lane::real : dtype == Dtype::boolean ? Lane::truth : Lane::integer;
}

// An expression is a list of these, for a stack machine.
struct Instruction {
  enum class Kind : uint8_t { operand, number, cast, call, floor_divide, remainder };
  Kind kind = Kind::number;
  Lane from = Lane::real;  // of the last argument
  Lane to = Lane::real;
  int64_t arity = 0;
  Function function = Function::activation;
  Activation activation = {};
  float real = 0;
  int64_t integer = 0;  // a number, or which operand
};

struct ExpressionOperand {
  Dtype dtype;
  Dims strides;  // 0 broadcasts
};

// The first operand is the result, which is not empty. The instructions are well typed.
// Operand i of an instruction is input i of the layer.
Prepared prepare_expression(const Context& context, std::vector<Instruction> instructions, const Dims& sizes,
                            const std::vector<ExpressionOperand>& operands);

}  // namespace torch_ext
