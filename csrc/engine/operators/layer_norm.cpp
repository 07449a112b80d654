// Layer norm and RMS norm, along one axis. A residual is added before.
#include "engine/planner.h"
#include "ops/norm/norm.h"

namespace torch_ext::engine {
namespace {

class LayerNorm final : public Operator {
 public:
  explicit LayerNorm(Fields& fields)
      : input_(fields.tensor("inputs")),
        residual_(fields.optional_tensor("residual")),
        scale_(fields.optional_constant("scale")),
        shift_(fields.optional_constant("shift")),
        axis_(fields.axis(-1)),
        epsilon_(fields.real("epsilon")),
        centred_(fields.kind() == "layer_norm"),
        activation_(fields.activation()) {}

  Shape infer(const Shapes& shapes) const override {
    const Shape& input = shapes.require_floats(input_);
    const Size length = input.sizes[shapes.axis_of(input, axis_)];
    shapes.require_vector("scale", scale_, length);
    shapes.require_vector("shift", shift_, length);
    if (residual_ != kNone) shapes.require_like("residual", shapes[residual_], input);
    return input;
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, order_with_last(planner[own].rank(), planner.axis_of(own, axis_)));
  }

  void prepare(Planner& planner) const override {
    const int64_t axis = planner.axis_of(input_, axis_);
    const Tensor input = planner.read_rows(input_, axis);
    Stage stage{nullptr, {input.address}};
    const Tensor& own = planner.write_rows(result, axis, residual_, stage);
    stage.layer = prepare_row_norm(planner.context(), {.input_stride = *input.row_stride(axis),
                                                       .output_stride = *own.row_stride(axis),
                                                       .rows = {0, own.elements() / own.sizes[axis]},
                                                       .columns = own.sizes[axis],
                                                       .weight = planner.floats(scale_),
                                                       .bias = planner.floats(shift_),
                                                       .epsilon = static_cast<float>(epsilon_),
                                                       .centred = centred_,
                                                       .activation = activation_});
    planner.add(std::move(stage));
  }

 private:
  const Value input_, residual_, scale_, shift_;
  const int64_t axis_;
  const double epsilon_;
  const bool centred_;
  const Activation activation_;
};

const Registration<LayerNorm> kLayerNorm("layer_norm");
const Registration<LayerNorm> kRmsNorm("rms_norm");

}  // namespace
}  // namespace torch_ext::engine
