#pragma once

#include "engine/operators/view.h"

namespace torch_ext::engine {

// As in Python, bounds may be negative, or lie outside.
class Slice final : public View {
 public:
  explicit Slice(Fields& fields);

  Shape infer(const Shapes& shapes) const override;

  // Where it begins, if it takes adjacent indices of that axis.
  std::optional<int64_t> start_along(const Planner& planner, int64_t axis) const;

 private:
  std::optional<Tensor> view(const Planner& planner, const Tensor& tensor) const override;
  int64_t first_index(const Planner& planner) const;

  const int64_t axis_;
  const SizeField start_;
  const std::optional<SizeField> end_;
  const int64_t step_;
};

}  // namespace torch_ext::engine
