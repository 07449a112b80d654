#pragma once

#include "engine/planner.h"
#include "ops/norm/norm.h"

namespace torch_ext::engine {

class GroupNormOperator final : public Operator {
 public:
  explicit GroupNormOperator(Fields& fields);

  Shape infer(const Shapes& shapes) const override;
  Dims strides(const Planner& planner, Value own) const override;
  bool waits_for_reader(const Planner& planner) const override;
  void prepare(Planner& planner) const override;

  // Adds the stage that measures a channels-last input, and gives the next one its inputs. The problem lacks its
  // output's stride.
  GroupNorm connect(Planner& planner, Stage& stage) const;

 private:
  GroupNorm describe(const Planner& planner) const;

  const Value input_, scale_, shift_, slope_;
  const int64_t groups_;
  const double epsilon_;
  const Activation activation_;
};

}  // namespace torch_ext::engine
