#include <algorithm>

#include "ops/conv/algorithms.h"
#include "ops/conv/int8_plan.h"
#include "ops/conv/regions.h"

namespace torch_ext {
namespace {

// Up to this, few pairs of calibrated activations add up to more than 256: under a tenth, and usually a hundredth.
constexpr int32_t kLowZeroPoint = 40;

// One of each for every channel.
struct Terms {
  std::vector<float> scale, bias;
  std::vector<uint8_t> padding_pixel;
  std::vector<int32_t> weight_zero_points;
};

std::vector<float> scaled(const float* values, int64_t count, float factor) {
  std::vector<float> result(count);
  std::transform(values, values + count, result.begin(), [factor](float value) { return value * factor; });
  return result;
}

Int8Plan plan_of(const Context& context, const QuantizedConv& layer) {
  auto [epilogue, factor] = requantization(layer.output_range, layer.residual_range, layer.activation);
  const int64_t channels = layer.shape.out_channels;
  const auto terms = std::make_shared<const Terms>(Terms{
      scaled(layer.weight_scale, channels, layer.input_range.scale * factor), scaled(layer.bias, channels, factor),
      std::vector<uint8_t>(layer.shape.in_channels, layer.input_range.zero_point), std::vector<int32_t>(channels, 0)});
  epilogue.scale = terms->scale.data();
  epilogue.bias = terms->bias.data();
  epilogue.slopes = layer.slopes;
  Filter filter = layer.filter;
  filter.is_signed = true;
  filter.zero_points = terms->weight_zero_points.data();
  ConvProblem<Int16Pairs> problem{
      layer.shape, {nullptr, layer.input, terms->padding_pixel.data()}, filter, epilogue, layer.output};
  problem.has_small_bytes = layer.input_range.zero_point <= kLowZeroPoint;
  Int8Plan planned = plan_int8_conv(context, problem);
  planned.terms.push_back(terms);
  return planned;
}

bool is_direct(const Int8Plan& planned) {
  return planned.plan.algorithm == Algorithm::direct && planned.problem.shape.in_channels > 0;
}

template <class F>
Prepared chain_in(const Context& context, const std::vector<Int8Plan>& chain) {
  const Targeted<F> last{context, chain.back().problem};
  return prepare_bottleneck<F>({context, chain[0].problem}, {context, chain[1].problem},
                               chain.size() > 2 ? &last : nullptr);
}

}  // namespace

Prepared prepare_quantized_conv(const Context& context, const QuantizedConv& layer) {
  const Int8Plan whole = plan_of(context, layer);
  if (!may_have_regions(layer.shape)) return prepare_int8_plan(context, whole);
  Prepared regions = prepare_regions<int8_t>(
      layer, whole.plan.cost, std::make_unique<Parts>(1, layer.output_range ? 1 : sizeof(float)),
      [&](const QuantizedConv& part) { return plan_of(context, part).plan.cost; },
      [&](const QuantizedConv& part) { return prepare_int8_plan(context, plan_of(context, part)); });
  return regions ? std::move(regions) : prepare_int8_plan(context, whole);
}

Prepared prepare_conv_chain(const Context& context, const QuantizedConv& first, const QuantizedConv& second,
                            const QuantizedConv* third) {
  if (third != nullptr && !is_pointwise(third->shape)) return nullptr;
  std::vector<Int8Plan> chain{plan_of(context, first), plan_of(context, second)};
  if (third != nullptr) chain.push_back(plan_of(context, *third));
  if (!is_direct(chain[0]) || chain[1].plan.algorithm != Algorithm::depthwise) return nullptr;
  if (third != nullptr && !is_direct(chain[2])) return nullptr;
  const bool quads = chain[0].quads;
  if (std::ranges::any_of(chain, [&](const Int8Plan& each) { return each.quads != quads; })) return nullptr;
  Prepared layer = (quads ? chain_in<ByteQuads> : chain_in<Int16Pairs>)(context, chain);
  for (size_t i = 0; layer && i < chain.size(); ++i) chain[i].lend_terms(*layer);
  return layer;
}

Prepared prepare_pass_and_conv(const Context& context, const Elementwise& pass, const QuantizedConv& conv) {
  const Int8Plan planned = plan_of(context, conv);
  if (!is_pointwise(conv.shape) || !is_direct(planned)) return nullptr;
  Prepared layer = planned.quads ? prepare_staged<ByteQuads>(pass, {context, planned.problem})
                                 : prepare_staged<Int16Pairs>(pass, {context, planned.problem});
  if (layer) planned.lend_terms(*layer);
  return layer;
}

}  // namespace torch_ext
