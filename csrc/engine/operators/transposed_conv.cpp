#include "engine/operators/weighted.h"
#include "engine/operators/window.h"

namespace torch_ext::engine {
namespace {

class TransposedConv final : public Weighted {
 public:
  explicit TransposedConv(Fields& fields)
      : Weighted(fields),
        window_(fields),
        output_padding_(fields.integers("output_padding", 0)),
        groups_(is_int8 ? 1 : fields.integer("groups", 1, 1)) {
    if (std::ssize(output_padding_) != window_.dims()) fields.fail("it needs an output_padding for each dimension");
    if (std::ranges::max(window_.stride) > kLargestStride) fields.fail("it has a stride above 1024");
    if (is_int8 && std::ranges::max(window_.dilation) > 1) fields.fail("an int8 one cannot be dilated");
  }

  Shape infer(const Shapes& shapes) const override {
    const Shape& given = shapes[input];
    window_.require_fit(shapes, given);
    const Dims filter = filter_sizes(shapes, given.rank());
    require_channels(shapes, given.sizes[1], filter[0]);
    shapes.require(filter[0] % groups_ == 0 && groups_ <= larger(1, filter[0]), "groups must divide the ", filter[0],
                   " input channels");
    Sizes sizes{given.sizes[0], filter[1] * groups_};
    for (int64_t dim = 0; dim < window_.dims(); ++dim) {
      const Size size = given.sizes[dim + 2];
      shapes.require(size.known().value_or(0) <= INT32_MAX, "input of ", given, " is too large");
      const int64_t margin = window_.span(dim, filter[dim + 2]) + output_padding_[dim] - window_.both_paddings(dim);
      sizes.push_back((size - 1) * window_.stride[dim] + margin);
      shapes.require(at_least(sizes.back(), 1), "the padding leaves no output for input of ", given);
    }
    return checked_result(shapes, sizes, filter[1] * groups_);
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, order_with_last(planner[own].rank(), 1));
  }

  void prepare(Planner& planner) const override {
    const Tensor& from = planner.read(input);
    Stage stage{nullptr, {from.address}};
    const Layout to = planner.write_rows(result, 1, epilogue.residual, stage).layout();
    add_stage(planner, std::move(stage), from.layout(), to, prepare_transposed_conv, prepare_quantized_transposed);
  }

  double flops(const Planner& planner) const override {
    return 2 * static_cast<double>(planner[input].elements()) *
           static_cast<double>(product_of(planner[weight].sizes, 1));
  }

 private:
  static constexpr int64_t kLargestStride = 1024;  // each phase is a layer of its own

  ConvShape conv_shape(const Planner& planner) const override {
    const Dims& from = planner[input].sizes;
    const Dims& to = planner[result].sizes;
    return {window_.axes(from, to, extents_of(planner[weight].sizes)), from[1], to[1], groups_};
  }

  Filter filter(const Planner& planner, const std::string& use, Terms& terms) const override {
    Filter own = Weighted::filter(planner, use + transposed_use(conv_shape(planner)), terms);
    std::swap(own.layout.strides[kBatch], own.layout.channel_stride);
    return own;
  }

  const WindowFields window_;
  const Numbers output_padding_;
  const int64_t groups_;
};

const Registration<TransposedConv> kTransposedConv("transposed_conv");
const Registration<TransposedConv> kInt8TransposedConv("int8_transposed_conv");

}  // namespace
}  // namespace torch_ext::engine
