// A linear layer along `axis`, whose int8 weight was rotated in blocks of 64 inputs. docs/int8.md gives the rotation.
#include "engine/operators/epilogue.h"
#include "ops/linear/rotated.h"

namespace torch_ext::engine {
namespace {

class RotatedLinearOperator final : public Operator {
 public:
  explicit RotatedLinearOperator(Fields& fields)
      : input_(fields.tensor("inputs")),
        weight_(fields.constant("weight")),
        weight_scale_(fields.constant("weight_scale")),
        axis_(fields.axis(-1)),
        depth_(fields.integer("depth", 1)),
        has_long_tails_(fields.flag("int16_input")),
        epilogue_(fields) {
    if (depth_ > kLongestRotatedRow || !epilogue_.quantization.empty())
      fields.fail("it takes at most 65536 inputs, and no qparams");
  }

  Shape infer(const Shapes& shapes) const override {
    Shape own = shapes.require_floats(input_);
    Size& channels = own.sizes[shapes.axis_of(own, axis_)];
    shapes.require(equal(channels, depth_), "input has ", channels, " channels, but weight takes ", depth_);
    channels = elements_of(shapes[weight_scale_].sizes);
    shapes.require_vector("weight_scale", weight_scale_, channels);
    shapes.require_like("weight", shapes[weight_], {Dtype::int8, {channels, round_up(depth_, kRotationBlock)}});
    if (epilogue_.residual != kNone) shapes.require_like("residual", shapes[epilogue_.residual], own);
    epilogue_.check(shapes, channels);
    return own;
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, order_with_last(planner[own].rank(), planner.axis_of(own, axis_)));
  }

  void prepare(Planner& planner) const override {
    const Tensor& weight = planner[weight_];
    if (!weight.has_strides({weight.sizes[1], 1}))
      throw std::invalid_argument("rotated_linear: weight must be contiguous");
    const int64_t axis = planner.axis_of(input_, axis_);
    const Tensor from = planner.read_rows(input_, axis);
    const auto terms = epilogue_.terms(planner, weight.sizes[0]);
    Stage stage{nullptr, {from.address}};
    RotatedLinear problem{from.elements() / depth_,
                          depth_,
                          weight.sizes[0],
                          *from.row_stride(axis),
                          *planner.write_rows(result, axis, epilogue_.residual, stage).row_stride(axis),
                          static_cast<const int8_t*>(planner.data_of(weight_)),
                          planner.floats(weight_scale_),
                          terms->epilogue};
    const auto kept = planner.packings(weight_, "rotated");
    problem.input = choose_input(planner.context(), problem, has_long_tails_, *kept);
    if (suits_rotated_matvec(problem)) {
      stage.layer = prepare_rotated_matvec(planner.context(), problem);
    } else {
      stage.inputs = {rounded_rows(planner, problem, from, axis)};
      stage.layer = prepare_rotated_gemm(planner.context(), problem, *kept);
    }
    stage.layer->keep_alive(terms);
    planner.add(std::move(stage));
  }

  double flops(const Planner& planner) const override {
    return 2 * static_cast<double>(planner[result].elements()) * static_cast<double>(depth_);
  }

 private:
  // The layers that read one value share them.
  Address rounded_rows(Planner& planner, const RotatedLinear& problem, const Tensor& from, int64_t axis) const {
    Address& rounded =
        planner.derived(input_, problem.input == RotatedInput::int16 ? "rotated int16" : "rotated int8", axis);
    if (rounded.buffer == kNoBuffer) {
      rounded = planner.temporary(Dtype::uint8, {rounded_bytes(problem)}, {0}).address;
      planner.add_helper({.layer = prepare_row_rounding(planner.context(), problem),
                          .inputs = {from.address},
                          .output = rounded,
                          .from = from.sizes,
                          .bytes = 1.5 * static_cast<double>(from.bytes())});
    }
    return rounded;
  }

  const Value input_, weight_, weight_scale_;
  const int64_t axis_, depth_;
  const bool has_long_tails_;
  const EpilogueFields epilogue_;
};

const Registration<RotatedLinearOperator> kRotatedLinear("rotated_linear");

}  // namespace
}  // namespace torch_ext::engine
