#pragma once

#include "engine/operators/weighted.h"
#include "engine/operators/window.h"

namespace torch_ext::engine {

class Affine;

class Conv final : public Weighted {
 public:
  explicit Conv(Fields& fields);

  Shape infer(const Shapes& shapes) const override;
  Dims strides(const Planner& planner, Value own) const override;
  void invite_operands(Planner& planner) const override;
  std::optional<Tensor> place_for(Planner& planner, Value residual) const override;
  bool waits_for_reader(const Planner& planner) const override;
  void prepare(Planner& planner) const override;
  double flops(const Planner& planner) const override;

  // The 2-D convolution that alone reads a value, as its input, if one does.
  static const Conv* only_reader_of(const Planner& planner, Value value);

  bool is_pointwise(const Planner& planner) const { return torch_ext::is_pointwise(conv_shape(planner)); }

 private:
  ConvShape conv_shape(const Planner& planner) const override;
  Border border() const override { return border_; }
  bool is_grouped() const { return groups_ > 1; }

  // These give false where the operators had better run apart.
  bool fuse_chain(Planner& planner, const Conv& before) const;
  bool fuse_affine(Planner& planner, const Affine& before) const;

  const WindowFields window_;
  const int64_t groups_;
  Border border_ = Border::constant;
};

}  // namespace torch_ext::engine
