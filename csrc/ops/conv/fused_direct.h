// A direct convolution inside a fused stage: it holds its weights, in the format that its plan chose.
#pragma once

#include <variant>

#include "ops/conv/algorithms.h"
#include "ops/conv/direct.h"

namespace torch_ext {

template <class F>
class FusedDirect {
  template <class Format>
  struct Packed {
    Packed(const Context& context, const ConvProblem<F>& problem)
        : direct(context, problem), weights(direct.weights(false)) {}

    const Direct<Format> direct;
    const typename Direct<Format>::Weights weights;
  };
  static constexpr bool kMaySaturate = std::is_same_v<F, Int16Pairs>;
  using Formats =
      std::conditional_t<kMaySaturate, std::variant<Packed<F>, Packed<SaturatingQuads>>, std::variant<Packed<F>>>;

 public:
  explicit FusedDirect(const Targeted<F>& given) : given_(given), packed_(pack(given_)) {}

  const ConvProblem<F>& problem() const { return given_.problem; }
  const FilterPanels& panels() const {
    return *std::visit([](const auto& own) { return &own.direct.panels(); }, packed_);
  }
  double work() const {
    return std::visit([](const auto& own) { return own.direct.work(); }, packed_);
  }
  BlockRequest block_request() const {
    return std::visit([](const auto& own) { return own.direct.block_request(); }, packed_);
  }

  void compute(const Box& box, Range slice, const void* input, const Destination<F>& to, bool input_in_cache) const {
    const auto run = [&](const auto& own) {
      own.direct.compute(box, slice, own.weights, source_for<F>(problem(), input),
                         {to.epilogue, to.layout, to.first, to.in_cache}, input_in_cache);
    };
    std::visit(run, packed_);
  }

 private:
  static Formats pack(const Targeted<F>& given) {
    if constexpr (kMaySaturate) {
      if (given.problem.saturating) return Formats(std::in_place_index<1>, given.context, given.problem);
    }
    return Formats(std::in_place_index<0>, given.context, given.problem);
  }

  const Targeted<F> given_;
  const Formats packed_;
};

}  // namespace torch_ext
