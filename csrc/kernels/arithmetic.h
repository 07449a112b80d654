// Arithmetic on two broadcast operands. A chunk of vectors takes each stage in turn, inside L1.
#pragma once

#include "kernels/access.h"
#include "kernels/activation.h"
#include "kernels/row_jobs.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline Floats read_side(const ArithmeticJob::Side& side, int64_t row, int64_t column, int64_t count) {
  const float* first = side.data + row * side.row_stride + column * side.column_stride;
  if (side.column_stride == 1) return count == kLanes<float> ? load<Floats>(first) : load_first<Floats>(first, count);
  if (side.column_stride == 0) return splat<Floats>(*first);
  Floats values{};
  for (int lane = 0; lane < count; ++lane) values[lane] = first[lane * side.column_stride];
  return values;
}

inline void arithmetic(const ArithmeticJob& shared) {
  constexpr int64_t kChunk = 32;
  constexpr int64_t kWidth = kLanes<float>;
  const ArithmeticJob job = shared;
  struct Cursor {
    int64_t row = 0, column = 0;
  };
  // Calls visit(index in the chunk, row, column, count of lanes), and returns how many vectors there were.
  const auto walk = [&](Cursor& at, auto visit) {
    int64_t index = 0;
    for (; index < kChunk && at.row < job.rows; ++index) {
      visit(index, at.row, at.column, smaller(kWidth, job.columns - at.column));
      at.column += kWidth;
      if (at.column >= job.columns) at = {at.row + 1, 0};
    }
    return index;
  };
  Floats a[kChunk];
  Floats b[kChunk];
  for (Cursor reading, writing; reading.row < job.rows;) {
    const int64_t count = walk(reading, [&](int64_t i, int64_t row, int64_t column, int64_t lanes) {
      a[i] = read_side(job.left, row, column, lanes);
      b[i] = read_side(job.right, row, column, lanes);
    });
    const auto activate = [&](Floats* values, const Activation& activation) {
      if (activation.kind != ActivationKind::none) activate_vectors<Rounding::fastest>(values, count, activation);
    };
    activate(a, job.left.activation);
    activate(b, job.right.activation);
    const auto each = [&](Arithmetic operation, auto combine) {
      for (int64_t i = 0; operation == job.operation && i < count; ++i) a[i] = combine(a[i], b[i]);
    };
    each(Arithmetic::add, [](Floats x, Floats y) { return x + y; });
    each(Arithmetic::subtract, [](Floats x, Floats y) { return x - y; });
    each(Arithmetic::multiply, [](Floats x, Floats y) { return x * y; });
    each(Arithmetic::divide, [](Floats x, Floats y) { return x / y; });
    activate(a, job.activation);
    walk(writing, [&](int64_t i, int64_t row, int64_t column, int64_t lanes) {
      store_first(job.output + row * job.output_stride + column, a[i], lanes);
    });
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
