#include "engine/operators/affine.h"

#include "engine/operators/conv.h"
#include "engine/operators/group_norm.h"

namespace torch_ext::engine {
namespace {

const Registration<Affine> kAffine("affine");

}  // namespace

Affine::Affine(Fields& fields) : Concat(fields), gate_(fields.optional_tensor("gate")), epilogue_(fields) {
  const bool has_float_terms = epilogue_.scale != kNone || epilogue_.slopes != kNone || !epilogue_.statistics.empty();
  if (gate_ != kNone && (has_float_terms || axis_ != 1)) fields.fail("a gate needs an axis of 1, and no other scale");
}

Shape Affine::infer(const Shapes& shapes) const {
  const QuantizationFields& quantization = epilogue_.quantization;
  const Shape own{quantization.result_dtype(), joined_sizes(shapes)};
  const Size channels = own.sizes[shapes.axis_of(own, axis_)];
  shapes.require(inputs_.size() == 1 || channels.known().value_or(0) <= INT32_MAX, "the inputs have too many channels");
  int64_t uint8_operands = 0;
  for (const Value input : inputs_) {
    const Dtype dtype = shapes[input].dtype;
    shapes.require(dtype == Dtype::float32 || dtype == Dtype::uint8, "it cannot take ", shapes[input]);
    uint8_operands += dtype == Dtype::uint8 ? 1 : 0;
  }
  if (gate_ != kNone) {
    Shape gate{Dtype::float32, own.sizes};
    std::fill(gate.sizes.begin() + 2, gate.sizes.end(), 1);
    shapes.require_like("gate", shapes[gate_], gate);
  }
  if (epilogue_.residual != kNone) {
    shapes.require_like("residual", shapes[epilogue_.residual],
                        {quantization.empty() ? Dtype::float32 : Dtype::uint8, own.sizes});
    uint8_operands += quantization.empty() ? 0 : 1;
  }
  epilogue_.check(shapes, channels);
  quantization.check(shapes, uint8_operands);
  return own;
}

// It treats all elements alike, so any dense order will do. A convolution after it then transposes bytes, not floats.
bool Affine::is_uniform() const {
  return inputs_.size() == 1 && gate_ == kNone && epilogue_.residual == kNone && !epilogue_.has_vectors();
}

bool Affine::only_joins(const Planner& planner) const {
  const QuantizationFields& quantization = epilogue_.quantization;
  if (gate_ != kNone || epilogue_.residual != kNone || epilogue_.has_vectors()) return false;
  if (epilogue_.activation.kind != ActivationKind::none) return false;
  if (quantization.output == kNone) return quantization.empty();
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (quantization.of_operand(planner, i) != quantization.of_result(planner)) return false;
  }
  return true;
}

bool Affine::only_quantizes(const Planner& planner) const {
  return inputs_.size() == 1 && gate_ == kNone && epilogue_.residual == kNone &&
         epilogue_.quantization.output != kNone && planner.axis_of(result, axis_) == 1;
}

Dims Affine::strides(const Planner& planner, Value own) const {
  if (is_uniform() && planner[inputs_[0]].is_dense()) return planner.strides_in(own, planner[inputs_[0]].order());
  return planner.strides_in(own, order_with_last(planner[own].rank(), planner.axis_of(own, axis_)));
}

void Affine::invite_operands(Planner& planner) const {
  if (inputs_.size() > 1 && only_joins(planner)) Concat::invite_operands(planner);
}

bool Affine::waits_for_reader(const Planner& planner) const {
  const Conv* reader = Conv::only_reader_of(planner, result);
  return reader != nullptr && planner.axis_of(result, axis_) == 1 && epilogue_.residual == kNone &&
         reader->is_pointwise(planner) && !only_joins(planner);
}

Elementwise Affine::describe(const Planner& planner, const Terms& terms) const {
  const Tensor& own = planner[result];
  const int64_t pixels = own.elements() / own.sizes[planner.axis_of(result, axis_)];
  const int64_t images = gate_ != kNone ? own.sizes[0] : 1;
  Elementwise problem{.inputs = {},
                      .images = images,
                      .pixels = pixels / images,
                      .scale = terms.epilogue.scale,
                      .gated = gate_ != kNone,
                      .shift = terms.epilogue.bias,
                      .activation = terms.epilogue.activation,
                      .output_quantization = epilogue_.quantization.of_result(planner),
                      .slopes = terms.epilogue.slopes};
  size_t described = 0;
  for (const Value input : inputs_) {
    const int64_t channels = planner[input].sizes[planner.axis_of(result, axis_)];
    const bool is_quantized = planner[input].dtype == Dtype::uint8;
    problem.inputs.push_back(
        {channels, channels, is_quantized ? epilogue_.quantization.of_operand(planner, described++) : std::nullopt});
  }
  problem.residual_quantization = epilogue_.quantization.of_operand(planner, described);
  return problem;
}

Elementwise Affine::connect(Planner& planner, Stage& stage, std::shared_ptr<Terms>& terms) const {
  const int64_t axis = planner.axis_of(result, axis_);
  terms = epilogue_.terms(planner, planner[result].sizes[axis]);
  Elementwise problem = describe(planner, *terms);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Tensor input = planner.read_rows(inputs_[i], axis);
    stage.inputs.push_back(input.address);
    problem.inputs[i].stride = *input.row_stride(axis);
  }
  if (gate_ != kNone) stage.gate = planner.read_dense(gate_, contiguous_order(planner[gate_].rank())).address;
  return problem;
}

// Only the residual must lie like the result, and in a plain sum either term can be that.
bool Affine::swaps_terms(Planner& planner) const {
  const bool is_sum = epilogue_.residual != kNone && inputs_.size() == 1 && gate_ == kNone;
  if (!is_sum || epilogue_.has_vectors() || !epilogue_.quantization.empty()) return false;
  const int64_t axis = planner.axis_of(result, axis_);
  const auto of_residual = planner.read(epilogue_.residual).row_stride(axis);
  const auto of_result = planner.write_rows(result, axis).row_stride(axis);
  return of_residual != of_result && planner[inputs_[0]].row_stride(axis) == of_result;
}

void Affine::fuse_group_norm(Planner& planner, const GroupNormOperator& before) const {
  Stage stage;
  const GroupNorm norm = before.connect(planner, stage);
  const std::shared_ptr<Terms> terms = epilogue_.terms(planner, norm.channels);
  Elementwise pass = describe(planner, *terms);
  pass.output_stride = *planner.write_rows(result, 1, kNone, stage).row_stride(1);
  stage.layer = prepare_group_norm(planner.context(), norm, Pass(planner.context(), pass));
  stage.layer->keep_alive(terms);
  planner.add(std::move(stage), std::array<const Operator*, 2>{&before, this});
}

void Affine::prepare(Planner& planner) const {
  if (const auto* before = planner.waiting<GroupNormOperator>(inputs_[0])) return fuse_group_norm(planner, *before);
  if (only_joins(planner)) return Concat::prepare(planner);
  const int64_t axis = planner.axis_of(result, axis_);
  const Tensor& first = planner.read(inputs_[0]);
  Stage stage;
  std::shared_ptr<Terms> terms;
  Elementwise problem;
  if (is_uniform() && first.is_dense() && !first.row_stride(axis) && !planner.is_invited(result)) {
    terms = epilogue_.terms(planner, 0);
    problem = describe(planner, *terms);
    problem.output_stride = problem.inputs[0].stride;
    stage.inputs = {first.address};
    stage.output = planner.write_dense(result, first.order()).address;
  } else {
    problem = connect(planner, stage, terms);
    Value residual = epilogue_.residual;
    if (swaps_terms(planner)) {
      const Tensor other = planner.read_rows(std::exchange(residual, inputs_[0]), axis);
      stage.inputs[0] = other.address;
      problem.inputs[0].stride = *other.row_stride(axis);
    }
    problem.output_stride = *planner.write_rows(result, axis, residual, stage).row_stride(axis);
  }
  stage.layer = prepare_elementwise(planner.context(), problem);
  stage.layer->keep_alive(terms);
  planner.add(std::move(stage));
}

}  // namespace torch_ext::engine
