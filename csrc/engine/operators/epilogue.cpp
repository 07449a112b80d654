#include "engine/operators/epilogue.h"

#include <cmath>

namespace torch_ext::engine {
namespace {

std::optional<Quantization> read_quantization(const Planner& planner, Value value) {
  if (value == kNone) return std::nullopt;
  return checked_quantization("qparams", planner.floats(value), planner[value].sizes[0]);
}

}  // namespace

QuantizationFields::QuantizationFields(Fields& fields)
    : inputs(fields.has("qparams") ? fields.constants("qparams") : Values{}),
      output(fields.optional_constant("output_qparams")) {}

void QuantizationFields::check(const Shapes& shapes, int64_t uint8_operands) const {
  shapes.require(std::ssize(inputs) >= uint8_operands,
                 "got an input of dtype uint8, but the model takes float32, quantized or not. Convert an image as for "
                 "the original model, such as with x.float() / 255");
  shapes.require(std::ssize(inputs) == uint8_operands, "it has ", std::ssize(inputs), " qparams for ", uint8_operands,
                 " inputs of dtype uint8");
  const auto check_one = [&](Value value) {
    const bool has_bounds = value != kNone && shapes[value].rank() == 1 && shapes[value].sizes[0].known() == 4;
    shapes.require_vector("qparams", value, has_bounds ? 4 : 2);
  };
  std::ranges::for_each(inputs, check_one);
  check_one(output);
}

std::optional<Quantization> QuantizationFields::of_operand(const Planner& planner, size_t index) const {
  return read_quantization(planner, index < inputs.size() ? inputs[index] : kNone);
}

std::optional<Quantization> QuantizationFields::of_result(const Planner& planner) const {
  return read_quantization(planner, output);
}

EpilogueFields::EpilogueFields(Fields& fields)
    : residual(fields.optional_tensor("residual")),
      scale(fields.optional_constant("scale")),
      bias(fields.optional_constant("bias")),
      shift(fields.optional_constant("shift")),
      slopes(fields.optional_constant("slopes")),
      statistics(fields.has("statistics") ? fields.constants("statistics", 2) : Values{}),
      epsilon(fields.has("epsilon") || !statistics.empty() ? fields.real("epsilon") : 0),
      activation(fields.activation()),
      quantization(fields) {
  if (slopes != kNone && activation.kind != ActivationKind::none) fields.fail("it has both slopes and an activation");
  if (!quantization.empty() && (!statistics.empty() || shift != kNone))
    fields.fail("it has terms that only a float32 layer takes");
}

void EpilogueFields::check(const Shapes& shapes, Size channels) const {
  shapes.require_vector("bias", bias, channels);
  shapes.require_vector("scale", scale, channels);
  shapes.require_vector("shift", shift, channels);
  for (const Value each : statistics) shapes.require_vector("each of statistics", each, channels);
  const bool is_shared = slopes != kNone && elements_of(shapes[slopes].sizes).known() == 1;
  shapes.require_vector("slopes", slopes, is_shared ? 1 : channels);
}

std::shared_ptr<Terms> EpilogueFields::terms(const Planner& planner, int64_t channels) const {
  auto terms = std::make_shared<Terms>();
  FloatEpilogue<float>& epilogue = terms->epilogue;
  epilogue = {.scale = planner.floats(scale),
              .bias = planner.floats(bias),
              .activation = activation,
              .slopes = planner.floats(slopes)};
  if (slopes != kNone && planner[slopes].sizes[0] == 1)
    epilogue.activation = {ActivationKind::leaky_relu, *std::exchange(epilogue.slopes, nullptr)};
  if (statistics.empty()) return terms;
  const float* const means = planner.floats(statistics[0]);
  const float* const variances = planner.floats(statistics[1]);
  const auto term = [](const float* values, int64_t c, double otherwise) {
    return values != nullptr ? values[c] : otherwise;
  };
  terms->folded.resize(2 * channels);
  for (int64_t c = 0; c < channels; ++c) {
    const double factor = term(epilogue.scale, c, 1) / std::sqrt(variances[c] + epsilon);
    terms->folded[c] = static_cast<float>(factor);
    terms->folded[channels + c] =
        static_cast<float>((term(epilogue.bias, c, 0) - means[c]) * factor + term(planner.floats(shift), c, 0));
  }
  epilogue.scale = terms->folded.data();
  epilogue.bias = epilogue.scale + channels;
  return terms;
}

}  // namespace torch_ext::engine
