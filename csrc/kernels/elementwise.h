// One function of an elementwise expression, on a tile that lies in L1.
#pragma once

#include "kernels/access.h"
#include "kernels/activation.h"
#include "kernels/row_jobs.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <int Arity, class Apply>
inline void map_tile(const ElementwiseJob& shared, Apply apply) {
  const ElementwiseJob job = shared;
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* starts[Arity];
    unroll<Arity>([&](int i) { starts[i] = job.operands[i].data + row * job.operands[i].row_stride; });
    float* const output = job.output + row * job.output_stride;
    along(job.columns, [&](auto access, int64_t column) {
      const auto operand = [&](int i) {
        return job.operands[i].is_broadcast ? splat<Floats>(*starts[i]) : read(access, starts[i] + column);
      };
      if constexpr (Arity == 1) access.write(output + column, apply(operand(0)));
      if constexpr (Arity == 2) access.write(output + column, apply(operand(0), operand(1)));
      if constexpr (Arity == 3) access.write(output + column, apply(operand(0), operand(1), operand(2)));
    });
  }
}

[[gnu::flatten]] inline void activate_rows(const ActivationJob& shared) {
  const ActivationJob job = shared;
  with_activation<Rounding::fastest, Floats>(job.activation, [&](auto activate) {
    for (int64_t row = 0; row < job.rows; ++row) {
      float* const values = job.values + row * job.stride;
      along(job.columns, [&](auto access, int64_t c) { access.write(values + c, activate(read(access, values + c))); });
    }
  });
}

inline Floats as_truth(Ints mask) { return bits_as<Floats>(mask & bits_as<int32_t>(1.0F)); }

[[gnu::flatten]] inline void elementwise(const ElementwiseJob& shared) {
  const ElementwiseJob job = shared;
  switch (job.function) {
    case Function::activation:
      return with_activation<Rounding::fastest, Floats>(job.activation, [&](auto apply) { map_tile<1>(job, apply); });
    case Function::negate:
      return map_tile<1>(job, [](Floats x) { return -x; });
    case Function::abs:
      return map_tile<1>(job, [](Floats x) { return with_sign_of(x, Floats{}); });
    case Function::exp:
      return map_tile<1>(job, [](Floats x) { return exp(x); });
    case Function::log:
      return map_tile<1>(job, [](Floats x) { return log(x); });
    case Function::sqrt:
      return map_tile<1>(job, [](Floats x) { return sqrt(x); });
    case Function::sin:
      return map_tile<1>(job, [](Floats x) { return sin(x); });
    case Function::cos:
      return map_tile<1>(job, [](Floats x) { return sin<true>(x); });
    case Function::erf:
      return map_tile<1>(job, [](Floats x) { return erf(x); });
    case Function::floor:
      return map_tile<1>(job, [](Floats x) { return round(x) - as_truth(round(x) > x); });
    case Function::round:
      return map_tile<1>(job, [](Floats x) { return round(x); });
    case Function::add:
      return map_tile<2>(job, [](Floats a, Floats b) { return a + b; });
    case Function::subtract:
      return map_tile<2>(job, [](Floats a, Floats b) { return a - b; });
    case Function::multiply:
      return map_tile<2>(job, [](Floats a, Floats b) { return a * b; });
    case Function::divide:
      return map_tile<2>(job, [](Floats a, Floats b) { return a / b; });
    case Function::maximum:
      return map_tile<2>(job, [](Floats a, Floats b) { return max_or_nan(a, b); });
    case Function::minimum:
      return map_tile<2>(job, [](Floats a, Floats b) { return -max_or_nan(-a, -b); });
    case Function::power:
      return map_tile<2>(job, [](Floats a, Floats b) {
        for (int lane = 0; lane < kLanes<float>; ++lane) a[lane] = __builtin_powf(a[lane], b[lane]);
        return a;
      });
    case Function::equal:
      return map_tile<2>(job, [](Floats a, Floats b) { return as_truth(a == b); });
    case Function::not_equal:
      return map_tile<2>(job, [](Floats a, Floats b) { return as_truth(a != b); });
    case Function::less:
      return map_tile<2>(job, [](Floats a, Floats b) { return as_truth(a < b); });
    case Function::less_equal:
      return map_tile<2>(job, [](Floats a, Floats b) { return as_truth(a <= b); });
    case Function::where:
      return map_tile<3>(job, [](Floats condition, Floats a, Floats b) { return condition != 0.0F ? a : b; });
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
