#pragma once

#include "engine/planner.h"

namespace torch_ext::engine {

// Its parts are made inside it where they can be, and are copied otherwise.
class Concat : public Operator {
 public:
  explicit Concat(Fields& fields) : inputs_(fields.tensors("inputs")), axis_(fields.axis()) {}

  Shape infer(const Shapes& shapes) const override;
  Dims strides(const Planner& planner, Value own) const override;
  void invite_operands(Planner& planner) const override;
  std::optional<Tensor> place_for(Planner& planner, Value value) const override;
  void prepare(Planner& planner) const override;
  Value appends_to() const override { return axis_ == 2 && kind == std::string_view("concat") ? inputs_[0] : kNone; }

 protected:
  virtual bool only_joins(const Planner&) const { return true; }
  Sizes joined_sizes(const Shapes& shapes) const;

  const Values inputs_;
  const int64_t axis_;

 private:
  const Concat* longest_prefix(const Planner& planner) const;
  Value guest(const Planner& planner, size_t part) const;
};

}  // namespace torch_ext::engine
