// Layers whose filter is put together while it is packed, so that the user's weights stay as they are.
#include <utility>

#include "engine/layers.h"

namespace torch_ext::engine {

Prepared Layers::prepare_stacked(const Numbers& linears, const Layout& input, const Layout& output) const {
  auto [problem, terms] = float_conv(linears[0], input, output);
  std::string use = "stacked";
  for (const int64_t index : linears) {
    const Step& step = program_.steps[index];
    const TensorInfo& weight = weights_.tensors[step.weight[0]];
    const int64_t channels = shapes_[index].channels();
    terms->pieces.push_back({weight.data, weight.layout, channels});
    problem.int16 &= float_conv(index, input, output).problem.int16;
    terms->folded.resize(terms->folded.size() + channels);
    if (const float* bias = floats(step.bias)) std::copy_n(bias, channels, terms->folded.end() - channels);
    use += " " + std::to_string(weights_.packings(step.weight[0], "")->serial());
  }
  terms->packings = weights_.packings(program_.steps[linears[0]].weight[0], use);
  problem.shape.out_channels = std::ssize(terms->folded);
  problem.filter = {.layout = {}, .kept = terms->packings.get(), .pieces = terms->pieces};
  problem.epilogue.bias = terms->folded.data();
  Prepared layer = prepare_float_conv<float>(context_, problem);
  layer->keep_alive(terms);
  return layer;
}

// With its channels sorted by their place in the square, each row of that square is one run of the output.
Prepared Layers::prepare_shuffled(int64_t conv, int64_t factor, const Layout& input) const {
  const int64_t places = factor * factor;
  const int64_t all = shapes_[conv].channels();
  const int64_t channels = all / places;
  const Extents pixels = extents_of(shapes_[conv]);
  const int64_t row = pixels[kWidth] * factor * channels;
  auto [problem, terms] = float_conv(
      conv, input, {{pixels[kHeight] * factor * row, 0, factor * row, factor * channels}, row, factor * channels});
  Layout layout = problem.filter.layout;
  const int64_t stride = std::exchange(layout.strides[kBatch], layout.strides[kBatch] * places);
  for (int64_t place = 0; place < places; ++place)
    terms->pieces.push_back({static_cast<const float*>(problem.filter.data) + place * stride, layout, channels});

  std::vector<float> sorted(3 * all);
  float* next = sorted.data();
  for (const float** vector : {&problem.epilogue.scale, &problem.epilogue.bias, &problem.epilogue.slopes}) {
    if (*vector == nullptr) continue;
    for (int64_t c = 0; c < all; ++c) next[c % places * channels + c / places] = (*vector)[c];
    *vector = std::exchange(next, next + all);
  }
  terms->folded = std::move(sorted);
  terms->packings = weights_.packings(program_.steps[conv].weight[0], "shuffled " + std::to_string(factor));
  problem.filter = {.layout = {}, .kept = terms->packings.get(), .pieces = terms->pieces};
  Prepared layer = prepare_conv_in_runs(context_, problem);
  if (layer) layer->keep_alive(terms);
  return layer;
}

}  // namespace torch_ext::engine
