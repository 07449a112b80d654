// Prepares the layer of a step, once it is known how its values lie.
#pragma once

#include "engine/plan.h"
#include "ops/conv/conv.h"
#include "ops/norm/norm.h"

namespace torch_ext::engine {

// Rows count as one row of pixels.
Extents extents_of(const Shape<int64_t>& shape);

// The stride of each of the shape's dimensions; 0 where its size is 1.
std::vector<int64_t> strides_of(const Shape<int64_t>& shape, const Layout& layout);

inline int64_t element_bytes(const Shape<int64_t>& shape) {
  return shape.dtype == Dtype::float32 || shape.dtype == Dtype::int32 ? 4 : 1;
}
inline int64_t elements_of(const Shape<int64_t>& shape) { return volume(extents_of(shape)) * shape.channels(); }

class Layers {
 public:
  Layers(const Context& context, const Program& program, const std::vector<Shape<int64_t>>& shapes,
         const Weights& weights)
      : context_(context), program_(program), shapes_(shapes), weights_(weights) {}

  // Other steps need inputs with adjacent channels, and evenly spaced pixels. Every output has those.
  static bool takes_any_layout(const Step& step);

  bool is_pointwise(int64_t conv) const { return torch_ext::is_pointwise(conv_shape(conv)); }

  // True for a pass that does nothing but join its inputs, of which bytes may have just one.
  bool only_copies(int64_t pass) const;

  // The inputs' layouts include that of a mask.
  Prepared prepare(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const;

  // Some steps take two layers. The first makes a value of this shape, which is the second's input or gate.
  std::optional<Shape<int64_t>> preliminary_shape(int64_t index) const;
  Prepared prepare_preliminary(int64_t index, const Layout& input) const;

  // These give null where the steps had better run apart.
  Prepared prepare_chain(const Numbers& convs, const Layout& input, const Layout& output) const;
  Prepared prepare_pass_and_conv(int64_t pass, int64_t conv, const std::vector<Layout>& inputs,
                                 const Layout& output) const;
  Prepared prepare_shuffled(int64_t conv, int64_t factor, const Layout& input) const;  // to a dense output

  // Linear steps that read one input, as one product whose output holds theirs side by side.
  Prepared prepare_stacked(const Numbers& linears, const Layout& input, const Layout& output) const;

  double flops(int64_t index) const;
  double weight_bytes(int64_t index) const;

 private:
  // Of an epilogue, with a batch norm folded in.
  struct Terms {
    FloatEpilogue<float> epilogue;
    std::vector<float> folded;
    std::vector<FilterPiece> pieces;
    std::shared_ptr<PackedWeights> packings;
  };
  template <class Problem>
  struct Held {
    Problem problem;
    std::shared_ptr<Terms> terms;
  };

  std::shared_ptr<Terms> terms_of(int64_t index) const;

  ConvShape conv_shape(int64_t index) const;
  Filter filter_of(int64_t index, std::string use, Terms& terms) const;
  Held<ConvProblem<Float32>> float_conv(int64_t index, const Layout& input, const Layout& output) const;
  Held<QuantizedConv> quantized_conv(int64_t index, const Layout& input, const Layout& output) const;
  Elementwise elementwise(int64_t index, const std::vector<Layout>& inputs, const Layout& output,
                          const Terms& terms) const;
  GroupNorm group_norm(int64_t index, const Layout& input, const Layout& output) const;
  Prepared row_norm(int64_t index, const Layout& input, const Layout& output) const;
  Prepared softmax(int64_t index, const Layout& input, const Layout& output) const;
  Prepared attention(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const;
  Prepared arithmetic(int64_t index, const std::vector<Layout>& inputs, const Layout& output) const;
  Prepared resize(int64_t index, const Layout& input, const Layout& output) const;

  template <class T>
  Prepared pool(const Step& step, const ConvShape& shape, int64_t input_stride, int64_t output_stride) const;

  const float* floats(const Numbers& weight) const;
  std::optional<Quantization> range(const Numbers& ranges, size_t position) const;

  const Context& context_;
  const Program& program_;
  const std::vector<Shape<int64_t>>& shapes_;
  const Weights& weights_;
};

}  // namespace torch_ext::engine
