// Prepares the layer of a step, once it is known how its values lie.
#pragma once

#include "engine/plan.h"
#include "ops/conv/conv.h"

namespace torch_ext::engine {

// Rows count as one row of pixels.
Extents extents_of(const Shape<int64_t>& shape);

inline int64_t element_bytes(const Shape<int64_t>& shape) { return shape.dtype == Dtype::float32 ? 4 : 1; }
inline int64_t elements_of(const Shape<int64_t>& shape) { return volume(extents_of(shape)) * shape.channels(); }

class Layers {
 public:
  Layers(const Context& context, const Program& program, const std::vector<Shape<int64_t>>& shapes,
         const Weights& weights)
      : context_(context), program_(program), shapes_(shapes), weights_(weights) {}

  // Only a convolution takes any input layout. All other values have pixels that lie evenly spaced.
  Prepared prepare(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const;

  // These give null where the steps had better run apart.
  Prepared prepare_chain(const Numbers& convs, const Layout& input, const Layout& output) const;
  Prepared prepare_pass_and_conv(int64_t pass, int64_t conv, const std::vector<Layout>& inputs,
                                 const Layout& output) const;

  double flops(int64_t index) const;
  double weight_bytes(int64_t index) const;

 private:
  struct HeldConv {
    ConvProblem<Float32> problem;
    std::shared_ptr<PackedWeights> packings;
  };

  ConvShape conv_shape(int64_t index) const;
  HeldConv float_conv(int64_t index, const Layout& input, const Layout& output) const;
  Prepared quantized_conv(int64_t index, const Layout& input, const Layout& output) const;
  Elementwise elementwise(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const;

  template <class T>
  Prepared pool(int64_t index, const Layout& input, const Layout& output) const;

  const float* floats(const Numbers& weight) const;
  std::optional<Quantization> range(const Numbers& ranges, size_t position) const;

  const Context& context_;
  const Program& program_;
  const std::vector<Shape<int64_t>>& shapes_;
  const Weights& weights_;
};

}  // namespace torch_ext::engine
