// The weights of a float32 filter with one group, rounded to 16 bits.
#pragma once

#include <functional>

#include "ops/conv/panel_weights.h"
#include "ops/rounding/rounding.h"

namespace torch_ext {

class RoundedFilter {
 public:
  // `pack` writes a panel of floats: `runs` runs, each of which holds all input channels some number of times.
  RoundedFilter(const Context& context, const ConvProblem<Float32>& problem, PackingKey key, const FilterPanels& panels,
                int64_t runs, int64_t run_length, const std::function<void(FilterColumns, float*)>& pack);

  const Sections& sections() const { return sections_; }
  const float* balance() const { return balance_.weights<float>(); }
  const int16_t* panel(int64_t index) const {
    return weights_.weights<int16_t>() + panels_.padded_begin(index) * depth_;
  }

 private:
  const FilterPanels& panels_;
  const Sections sections_;
  const int64_t depth_;
  Packing balance_, weights_;
};

}  // namespace torch_ext
