#pragma once

#include "engine/planner.h"

namespace torch_ext::engine {

// An operator that only gives its input other sizes and strides.
class View : public Operator {
 public:
  explicit View(Fields& fields) : input(fields.tensor("inputs")) {}

  Dims strides(const Planner& planner, Value own) const override {
    const std::optional<Tensor> viewed = view(planner, planner[input]);
    return viewed ? viewed->strides : Operator::strides(planner, own);
  }

  void prepare(Planner& planner) const override { planner.set_view(result, *view(planner, planner.read(input))); }

  const Value input;

 protected:
  virtual std::optional<Tensor> view(const Planner& planner, const Tensor& tensor) const = 0;
};

// One that keeps every element, so that the input can be made where the result is needed.
class InvertibleView : public View {
 public:
  using View::View;

  void invite_operands(Planner& planner) const override {
    if (planner.is_invited(result)) planner.invite(input, *this);
  }

  std::optional<Tensor> place_for(Planner& planner, Value) const override {
    const std::optional<Tensor> home = planner.home(result);
    return home ? inverse(planner, *home) : std::nullopt;
  }

 protected:
  virtual std::optional<Tensor> inverse(const Planner& planner, const Tensor& tensor) const = 0;
};

}  // namespace torch_ext::engine
