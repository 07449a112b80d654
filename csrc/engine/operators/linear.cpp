// Multiplies the last dimension by a weight of outputs x inputs, which may have any strides.
#include "ops/linear/linear.h"

#include "engine/operators/weighted.h"

namespace torch_ext::engine {
namespace {

constexpr int64_t kMostUnpackedRows = 4;  // for more, float32 weights are worth a packed copy
constexpr int64_t kMostStacked = 4;       // layers

class LinearOperator final : public Weighted {
 public:
  explicit LinearOperator(Fields& fields) : Weighted(fields), unpacked_(!is_int8 && fields.flag("unpacked")) {}

  Shape infer(const Shapes& shapes) const override {
    Sizes sizes = shapes[input].sizes;
    shapes.require(!sizes.empty(), "input must have a dimension");
    const Dims filter = filter_sizes(shapes, 2);
    shapes.require(filter[1] > 0 || shapes[weight].dtype == Dtype::float32 || is_int8, "weight is empty");
    require_channels(shapes, sizes.back(), filter[1]);
    sizes.back() = filter[0];
    return checked_result(shapes, sizes, filter[0]);
  }

  void prepare(Planner& planner) const override {
    if (is_stacked(planner)) return;
    const int64_t last = planner[result].rank() - 1;
    const Tensor from = planner.read_rows(input, last);
    if (!reads_weight_in_place(planner) && stack_siblings(planner, from)) return;
    Stage stage{nullptr, {from.address}};
    const Tensor& to = planner.write_rows(result, last, epilogue.residual, stage);
    if (!reads_weight_in_place(planner))
      return add_stage(planner, std::move(stage), as_pixels(from), as_pixels(to), prepare_float_conv<float>,
                       prepare_quantized_conv);
    const Tensor& matrix = planner[weight];
    const auto terms = epilogue.terms(planner, matrix.sizes[0]);
    const Linear problem{
        rows_of(to),          matrix.sizes[1],
        matrix.sizes[0],      *from.row_stride(last),
        *to.row_stride(last), {planner.data_of(weight), matrix.dtype, matrix.strides[1], matrix.strides[0]},
        terms->epilogue};
    SplitSums split = prepare_split_sums(planner.context(), problem);
    if (!split.parts) {
      stage.layer = unpacked_layer(planner, problem, from, stage.inputs);
      stage.layer->keep_alive(terms);
      return planner.add(std::move(stage));
    }
    const Address sums = planner.temporary(Dtype::float32, {split.floats}, {0}).address;
    planner.add({.layer = std::move(split.parts), .inputs = std::exchange(stage.inputs, {sums}), .output = sums});
    stage.layer = std::move(split.total);
    stage.layer->keep_alive(terms);
    planner.add_helper(std::move(stage));
  }

  double flops(const Planner& planner) const override {
    return 2 * static_cast<double>(planner[result].elements()) * static_cast<double>(planner[weight].sizes[1]);
  }

 private:
  static int64_t rows_of(const Tensor& tensor) { return product_of(tensor.sizes, 0, tensor.rank() - 1); }

  // It may add a stage that prepares the rows, and change the inputs to match.
  Prepared unpacked_layer(Planner& planner, const Linear& problem, const Tensor& from,
                          std::vector<Address>& inputs) const {
    const Context& context = planner.context();
    if (bfloat16 && suits_bfloat16_gemm(context, problem)) {
      inputs = {rounded_rows(planner, problem, from)};
      return prepare_bfloat16_gemm(context, problem);
    }
    if (!suits_paired_linear(context, problem)) return prepare_unpacked_linear(context, problem);
    PairedLinear paired = prepare_paired_linear(context, problem, *planner.packings(weight, ""));
    if (!paired.product) return prepare_unpacked_linear(context, problem);
    inputs.push_back(planner.temporary(Dtype::float32, {paired.floats}, {0}).address);
    planner.add_helper({.layer = std::move(paired.pairing),
                        .inputs = {from.address},
                        .output = inputs.back(),
                        .from = from.sizes,
                        .bytes = 2 * static_cast<double>(from.bytes())});
    return std::move(paired.product);
  }

  // The layers that read one value share them.
  Address rounded_rows(Planner& planner, const Linear& problem, const Tensor& from) const {
    Address& rounded = planner.derived(input, "bfloat16");
    if (rounded.buffer == kNoBuffer) {
      rounded = planner.temporary(Dtype::bfloat16, {problem.rows, bfloat16_row_stride(problem)}, {0, 1}).address;
      planner.add_helper({.layer = prepare_bfloat16_rounding(planner.context(), problem),
                          .inputs = {from.address},
                          .output = rounded,
                          .from = from.sizes,
                          .bytes = 1.5 * static_cast<double>(from.bytes())});
    }
    return rounded;
  }

  // A convolution takes rows as one row of pixels.
  static Layout as_pixels(const Tensor& tensor) {
    return {dense_strides({1, 1, 1, rows_of(tensor)}, *tensor.row_stride(tensor.rank() - 1))};
  }

  ConvShape conv_shape(const Planner& planner) const override {
    const int64_t rows = rows_of(planner[result]);
    return {{Window{}, Window{}, Window{}, Window{rows, rows}}, planner[weight].sizes[1], planner[weight].sizes[0]};
  }

  // Dot products sum in another order than the tile, so int16 and strict mode, which ignore the batch, do without.
  bool reads_weight_in_place(const Planner& planner) const {
    const Tensor& matrix = planner[weight];
    if (matrix.dtype != Dtype::float32) return !is_int8;
    const bool is_few = rows_of(planner[result]) <= kMostUnpackedRows && !planner.context().strict;
    return (is_few || unpacked_) && matrix.sizes[1] > 0 && !int16 && std::ranges::count(matrix.strides, 1) > 0;
  }

  // The projections to query, key and value: plain layers of one input, whose results are cut into heads.
  bool is_projection(const Planner& planner) const {
    const Operator* const reader = planner.source(result).only_reader();
    const bool is_plain = epilogue.residual == kNone && epilogue.scale == kNone && epilogue.slopes == kNone &&
                          epilogue.statistics.empty() && epilogue.activation.kind == ActivationKind::none;
    return is_plain && reader != nullptr && reader->kind == std::string_view("reshape") &&
           planner[weight].dtype == Dtype::float32 && planner[result].elements() > 0;
  }

  // Nothing else gives a projection its place before it is prepared.
  bool is_stacked(const Planner& planner) const { return planner.is_made(result); }

  // Tries to make such layers in one matrix multiplication, whose filter is put together while it is packed.
  bool stack_siblings(Planner& planner, const Tensor& from) const {
    if (!is_projection(planner)) return false;
    PerDimension<const Operator*> stack;
    auto [problem, terms] = float_problem(planner, as_pixels(from), {});
    std::string use = "stacked";
    for (const Operator* reader : planner.source(input).readers) {
      const auto* each = dynamic_cast<const LinearOperator*>(reader);
      if (each == nullptr || each->result < result || each->int16 != int16 || each->input != input ||
          !each->is_projection(planner) || each->reads_weight_in_place(planner) || stack.size() == kMostStacked) {
        continue;
      }
      const auto [own, own_terms] = each->float_problem(planner, {}, {});
      const int64_t channels = own.shape.out_channels;
      stack.push_back(each);
      terms->pieces.push_back({own.filter.data, own.filter.layout, channels});
      problem.int16 &= own.int16;
      terms->folded.resize(terms->folded.size() + channels);
      if (own.epilogue.bias != nullptr) std::copy_n(own.epilogue.bias, channels, terms->folded.end() - channels);
      use += " " + std::to_string(own_terms->packings->serial());
    }
    if (stack.size() < 2) return false;
    Dims sizes = from.sizes;
    sizes.back() = std::ssize(terms->folded);
    const Tensor whole = planner.temporary(Dtype::float32, sizes, contiguous_order(sizes.size()));
    int64_t start = 0;
    for (const Operator* each : stack) {
      const int64_t channels = planner[each->result].sizes.back();
      planner.set_view(each->result, whole.sliced(whole.rank() - 1, std::exchange(start, start + channels), channels));
    }
    terms->packings = planner.packings(weight, use);
    problem.shape.out_channels = sizes.back();
    problem.filter = {.layout = {}, .kept = terms->packings.get(), .pieces = terms->pieces};
    problem.epilogue.bias = terms->folded.data();
    problem.output = as_pixels(whole);
    Stage stage{.layer = prepare_float_conv<float>(planner.context(), problem),
                .inputs = {from.address},
                .output = whole.address,
                .to = sizes};
    stage.layer->keep_alive(terms);
    planner.add(std::move(stage), stack);
    return true;
  }

  const bool unpacked_;  // a packed copy would cost too much memory
};

const Registration<LinearOperator> kLinear("linear");
const Registration<LinearOperator> kInt8Linear("int8_linear");

}  // namespace
}  // namespace torch_ext::engine
