#pragma once

#include "engine/operators/concat.h"
#include "engine/operators/epilogue.h"

namespace torch_ext::engine {

class GroupNormOperator;

// A layer's epilogue on its own, for inputs that are joined along their channels: a batch norm, a squeeze-and-excite
// gate, or a change of quantization.
class Affine final : public Concat {
 public:
  explicit Affine(Fields& fields);

  Shape infer(const Shapes& shapes) const override;
  Dims strides(const Planner& planner, Value own) const override;
  void invite_operands(Planner& planner) const override;
  bool waits_for_reader(const Planner& planner) const override;
  void prepare(Planner& planner) const override;

  // Gives the stage its inputs. The problem lacks its output's stride, and borrows from `terms`.
  Elementwise connect(Planner& planner, Stage& stage, std::shared_ptr<Terms>& terms) const;

  bool only_quantizes(const Planner& planner) const;  // one tensor, whose channels are its second dimension

 private:
  void fuse_group_norm(Planner& planner, const GroupNormOperator& before) const;
  bool swaps_terms(Planner& planner) const;
  bool only_joins(const Planner& planner) const override;
  bool is_uniform() const;
  Elementwise describe(const Planner& planner, const Terms& terms) const;

  const Value gate_;
  const EpilogueFields epilogue_;
};

}  // namespace torch_ext::engine
