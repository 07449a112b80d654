#include "engine/operators/conv.h"
#include "ops/resize/resize.h"

namespace torch_ext::engine {
namespace {

class PixelShuffleOperator final : public Operator {
 public:
  explicit PixelShuffleOperator(Fields& fields) : input_(fields.tensor("inputs")), factor_(fields.integer("size", 1)) {}

  Shape infer(const Shapes& shapes) const override {
    const Sizes& sizes = shapes.require_floats(input_).sizes;
    const int64_t places = factor_ * factor_;
    shapes.require(sizes.size() == 4 && at_least(sizes[1], places) && equal(sizes[1] % places, 0),
                   "input must be 4-D, with channels that the square of its size divides, got ", sizes);
    return {Dtype::float32, {sizes[0], sizes[1] / places, sizes[2] * factor_, sizes[3] * factor_}};
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, order_with_last(4, 1));
  }

  void prepare(Planner& planner) const override {
    const Tensor& own = planner.write_rows(result, 1);
    const Conv* before = planner.waiting<Conv>(input_);
    if (before != nullptr && factor_ > 1 && own.row_stride(1) == own.sizes[1] && fuse(planner, *before)) return;
    const Tensor& input = planner.read(input_);
    const PixelShuffle problem{extents_of(input.sizes), own.sizes[1], factor_, input.layout(), own.layout()};
    planner.add({prepare_pixel_shuffle(planner.context(), problem), {input.address}, {}, {}, own.address});
  }

 private:
  // Tries to have the convolution store its results where they belong. With its channels sorted by their place in the
  // square, each row of that square is one run of the output.
  bool fuse(Planner& planner, const Conv& conv) const {
    const int64_t places = factor_ * factor_;
    const int64_t channels = planner[result].sizes[1];
    const int64_t all = channels * places;
    const Extents pixels = extents_of(planner[input_].sizes);
    const int64_t row = pixels[kWidth] * factor_ * channels;
    const Tensor& from = planner.read(conv.input);
    auto [problem, terms] = conv.float_problem(
        planner, from.layout(),
        {{pixels[kHeight] * factor_ * row, 0, factor_ * row, factor_ * channels}, row, factor_ * channels});
    Layout layout = problem.filter.layout;
    const int64_t stride = std::exchange(layout.strides[kBatch], layout.strides[kBatch] * places);
    for (int64_t place = 0; place < places; ++place, problem.filter.skip<float>(stride))
      terms->pieces.push_back({problem.filter.data, layout, channels});

    std::vector<float> sorted(3 * all);
    float* next = sorted.data();
    for (const float** vector : {&problem.epilogue.scale, &problem.epilogue.bias, &problem.epilogue.slopes}) {
      if (*vector == nullptr) continue;
      for (int64_t c = 0; c < all; ++c) next[c % places * channels + c / places] = (*vector)[c];
      *vector = std::exchange(next, next + all);
    }
    terms->folded = std::move(sorted);
    terms->packings = planner.packings(conv.weight, "shuffled " + std::to_string(factor_));
    problem.filter = {
        .layout = {}, .kept = terms->packings.get(), .pieces = terms->pieces, .narrow = problem.filter.narrow};
    Stage stage{prepare_conv_in_runs(planner.context(), problem), {from.address}, {}, {}, planner[result].address};
    if (!stage.layer) return false;
    stage.layer->keep_alive(terms);
    planner.add(std::move(stage), std::array<const Operator*, 2>{&conv, this});
    return true;
  }

  const Value input_;
  const int64_t factor_;
};

const Registration<PixelShuffleOperator> kPixelShuffle("pixel_shuffle");

}  // namespace
}  // namespace torch_ext::engine
