#pragma once

#include <type_traits>

#include "base/parallel.h"
#include "kernels/target.h"

namespace torch_ext {

// Which layers a plan runs depth first.
enum class Chaining : uint8_t { by_cost, never, always };

// What a driver runs with. It is read once per call, so a change of settings never splits one.
struct Context {
  const Target* target = nullptr;
  Threads threads;
  bool strict = false;
  const char* forced_algorithm = nullptr;  // for tests; ignored where it cannot serve the shape
  Chaining chaining = Chaining::by_cost;   // for tests and benchmarks

  // Beside such multiplies, fetching weights and skipping zeros cost more.
  bool multiplies_wide() const { return target->isa >= Isa::avx512 && cpu_has_wide_multipliers(); }

  bool runs_on_xeon() const { return multiplies_wide() && cpu_is_xeon(); }

  // A few rows are never rounded to it, so strict mode, which ignores the batch, does without.
  bool multiplies_bfloat16() const { return target->matrix != nullptr && !strict; }

  // The emulated target does, so that any CPU tests them.
  bool pairs_products() const {
    return target->common->paired.gemm != nullptr && (target->isa == Isa::generic || cpu_has_separate_adders());
  }

  // That choice changes bits and depends on the batch, which strict mode ignores.
  bool pairs_floats() const { return pairs_products() && !strict; }

  const RowKernels& rows() const { return target->common->rows; }

  template <class T>
  const FloatKernels<T>& floats() const {
    if constexpr (std::is_same_v<T, float>) {
      return target->common->float32;
    } else {
      return target->common->float64;
    }
  }

  template <class F>
  const ProductKernels<F>& products() const {
    if constexpr (std::is_same_v<F, Int16Pairs>) {
      return target->integer->pairs;
    } else if constexpr (std::is_same_v<F, ByteQuads>) {
      return target->integer->quads;
    } else if constexpr (std::is_same_v<F, SaturatingQuads>) {
      return target->integer->saturating.product;
    } else if constexpr (std::is_same_v<F, ByteGroups>) {
      return target->integer->saturating.groups;
    } else if constexpr (std::is_same_v<F, Bfloat16Pairs>) {
      return target->matrix->bfloat16;
    } else {
      return floats<typename F::Sum>().product;
    }
  }
};

}  // namespace torch_ext
