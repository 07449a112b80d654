#include "engine/operators/group_norm.h"

#include "engine/operators/affine.h"

namespace torch_ext::engine {
namespace {

const Registration<GroupNormOperator> kGroupNorm("group_norm");

// It then sums in another order, which strict mode does not allow.
bool is_planar(const Planner& planner, const Tensor& input) {
  return !planner.context().strict && !input.row_stride(1) &&
         input.has_strides(strides_for(input.sizes, contiguous_order(input.rank())));
}

}  // namespace

GroupNormOperator::GroupNormOperator(Fields& fields)
    : input_(fields.tensor("inputs")),
      scale_(fields.optional_constant("scale")),
      shift_(fields.optional_constant("shift")),
      slope_(fields.optional_constant("slopes")),
      groups_(fields.integer("groups", 1)),
      epsilon_(fields.real("epsilon")),
      activation_(fields.activation()) {
  if (slope_ != kNone && activation_.kind != ActivationKind::none) fields.fail("it has both slopes and an activation");
}

Shape GroupNormOperator::infer(const Shapes& shapes) const {
  const Shape& input = shapes.require_floats(input_);
  shapes.require(input.rank() >= 2 && equal(input.sizes[1] % groups_, 0), "groups must divide the channels of ", input);
  shapes.require_vector("scale", scale_, input.sizes[1]);
  shapes.require_vector("shift", shift_, input.sizes[1]);
  shapes.require_vector("slopes", slope_, 1);
  return input;
}

Dims GroupNormOperator::strides(const Planner& planner, Value own) const {
  return is_planar(planner, planner[input_]) ? Operator::strides(planner, own)
                                             : planner.strides_in(own, order_with_last(planner[own].rank(), 1));
}

bool GroupNormOperator::waits_for_reader(const Planner& planner) const {
  const auto* reader = dynamic_cast<const Affine*>(planner.source(result).only_reader());
  return reader != nullptr && reader->only_quantizes(planner) && !is_planar(planner, planner[input_]);
}

GroupNorm GroupNormOperator::describe(const Planner& planner) const {
  const Tensor& given = planner[input_];
  return {
      .images = given.sizes[0],
      .pixels = product_of(given.sizes, 2),
      .channels = given.sizes[1],
      .groups = groups_,
      .weight = planner.floats(scale_),
      .bias = planner.floats(shift_),
      .epsilon = epsilon_,
      .activation = slope_ == kNone ? activation_ : Activation{ActivationKind::leaky_relu, *planner.floats(slope_)}};
}

GroupNorm GroupNormOperator::connect(Planner& planner, Stage& stage) const {
  GroupNorm norm = describe(planner);
  const Tensor input = norm.joined() > 1 ? planner.read_dense(input_, order_with_last(planner[input_].rank(), 1))
                                         : planner.read_rows(input_, 1);
  norm.input_stride = *input.row_stride(1);
  stage.inputs = {input.address};
  stage.gate = planner.temporary(Dtype::float32, {norm.moments()}, {0}).address;
  planner.add({prepare_group_moments(planner.context(), norm), {input.address}, {}, {}, stage.gate},
              std::array<const Operator*, 1>{this});
  return norm;
}

void GroupNormOperator::prepare(Planner& planner) const {
  if (const Tensor& given = planner.read(input_); is_planar(planner, given)) {
    const Address output = planner.write_dense(result, contiguous_order(given.rank())).address;
    return planner.add(
        {prepare_planar_group_norm(planner.context(), describe(planner)), {given.address}, {}, {}, output});
  }
  Stage stage;
  GroupNorm norm = connect(planner, stage);
  norm.output_stride = *planner.write_rows(result, 1, kNone, stage).row_stride(1);
  stage.layer = prepare_group_norm(planner.context(), norm);
  planner.add(std::move(stage));
}

}  // namespace torch_ext::engine
