#include "engine/operators/weighted.h"

namespace torch_ext::engine {
namespace {

// Such a bias cancels an offset in the input, as a batch norm's does, but not the error of rounding that offset.
bool has_large_bias(const float* bias, int64_t channels) {
  constexpr double kLargestBias = 8;  // the root of the mean square; activations are of the order of 1
  double squares = 0;
  for (int64_t c = 0; bias != nullptr && c < channels; ++c) squares += static_cast<double>(bias[c]) * bias[c];
  return squares > kLargestBias * kLargestBias * static_cast<double>(channels);
}

}  // namespace

Weighted::Weighted(Fields& fields)
    : input(fields.tensor("inputs")),
      weight(fields.constant("weight")),
      epilogue(fields),
      is_int8(fields.kind().starts_with("int8_")),
      int16(!is_int8 && fields.flag("int16")),
      bfloat16(!is_int8 && fields.flag("bfloat16") && !int16) {
  const bool has_int8_terms =
      !epilogue.quantization.inputs.empty() && epilogue.scale != kNone && epilogue.bias != kNone;
  if (is_int8 ? !has_int8_terms : !epilogue.quantization.empty())
    fields.fail("an int8 layer needs qparams, a scale and a bias, and a float32 one takes no qparams");
}

Dims Weighted::filter_sizes(const Shapes& shapes, int64_t rank) const {
  const Shape& given = shapes[weight];
  const bool has_dtype = is_int8 ? given.dtype == Dtype::int8 : is_floating(given.dtype);
  shapes.require(has_dtype && given.rank() <= rank && given.rank() >= smaller(rank, 3), "weight must be ", rank, "-D ",
                 is_int8 ? "int8" : "float32", ", got ", given);
  Dims sizes;
  double elements = 1;
  for (const Size& size : given.sizes) {
    shapes.require(sizes.size() < 2 || size.number() >= 1, "weight must have at least one tap in each dimension");
    if (!sizes.empty()) elements *= static_cast<double>(larger(1, size.number()));
    sizes.push_back(size.number());
  }
  shapes.require(elements <= INT32_MAX && sizes[0] <= INT32_MAX, "weight of ", given, " is too large");
  while (sizes.size() < rank) sizes.insert(2, 1);
  return sizes;
}

void Weighted::require_channels(const Shapes& shapes, Size given, int64_t wanted) const {
  shapes.require(equal(given, wanted), "input has ", given, " channels, but weight takes ", wanted);
}

Shape Weighted::checked_result(const Shapes& shapes, const Sizes& sizes, int64_t channels) const {
  const Dtype operands = is_int8 ? Dtype::uint8 : Dtype::float32;
  const bool has_residual = epilogue.residual != kNone;
  epilogue.quantization.check(shapes,
                              (shapes[input].dtype == Dtype::uint8 ? 1 : 0) + (is_int8 && has_residual ? 1 : 0));
  shapes.require_like("input", shapes[input], {operands, shapes[input].sizes});
  if (has_residual) shapes.require_like("residual", shapes[epilogue.residual], {operands, sizes});
  epilogue.check(shapes, channels);
  return {epilogue.quantization.result_dtype(), sizes};
}

Filter Weighted::filter(const Planner& planner, const std::string& use, Terms& terms) const {
  const Tensor& own = planner[weight];
  terms.packings = planner.packings(weight, use);
  return {.data = planner.data_of(weight),
          .layout = layout_of(own.sizes, own.strides),
          .kept = terms.packings.get(),
          .narrow = bytes_of(own.dtype) == 2 ? own.dtype : Dtype::other};
}

Weighted::Held<ConvProblem<Float32>> Weighted::float_problem(const Planner& planner, const Layout& from,
                                                             const Layout& to) const {
  const ConvShape shape = conv_shape(planner);
  const auto terms = epilogue.terms(planner, shape.out_channels);
  return {{.shape = shape,
           .input = {.layout = from, .border = border()},
           .filter = filter(planner, "", *terms),
           .epilogue = terms->epilogue,
           .output = to,
           .int16 = int16 && !has_large_bias(terms->epilogue.bias, shape.out_channels),
           .bfloat16 = bfloat16},
          terms};
}

Weighted::Held<QuantizedConv> Weighted::quantized_problem(const Planner& planner, const Layout& from,
                                                          const Layout& to) const {
  const ConvShape shape = conv_shape(planner);
  const auto terms = epilogue.terms(planner, shape.out_channels);
  const QuantizationFields& quantization = epilogue.quantization;
  const Quantization of_input = *quantization.of_operand(planner, 0);
  return {{shape, from, to, filter(planner, quantized_use(of_input), *terms), terms->epilogue.scale,
           terms->epilogue.bias, of_input, quantization.of_operand(planner, 1), quantization.of_result(planner),
           terms->epilogue.activation, terms->epilogue.slopes},
          terms};
}

}  // namespace torch_ext::engine
