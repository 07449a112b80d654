// The experts of a mixture. Each multiplies its own rows, which end where `ends` says, by its own matrix of `weight`:
// experts x inputs x outputs. Rows after the last end give zeros.
#include "engine/planner.h"
#include "ops/linear/linear.h"

namespace torch_ext::engine {
namespace {

// Only a call knows how many rows an expert has, so each task prepares its own layer, for some of the columns.
class Experts final : public Layer {
 public:
  Experts(const Context& context, const Linear& all, int64_t experts, int64_t expert_stride)
      : alone_(context), all_(all), experts_(experts), expert_stride_(expert_stride) {
    alone_.threads.count = 1;
    threads =
        context.threads.worth(static_cast<double>(all.depth * all.columns) * static_cast<double>(all.rows) / 8).count;
    parts_ = smaller(threads, ceil_div(all.columns, kMatvecUnit));
    tasks = parts_ * (experts + 1);
    algorithm = "grouped gemm";
  }

  void run(int64_t task, const Buffers& buffers) const override {
    const int64_t expert = task % (experts_ + 1);
    const Range rows = rows_of(expert, static_cast<const int32_t*>(buffers.inputs[1]));
    const Range units = even_part(ceil_div(all_.columns, kMatvecUnit), parts_, task / (experts_ + 1));
    const int64_t first = units.begin * kMatvecUnit;
    if (rows.size() == 0) return;
    Linear own = all_;
    own.rows = rows.size();
    own.columns = smaller(all_.columns, units.end * kMatvecUnit) - first;
    float* const output = static_cast<float*>(buffers.output) + rows.begin * own.output_stride + first;
    if (expert == experts_) {
      for (int64_t row = 0; row < own.rows; ++row) std::fill_n(output + row * own.output_stride, own.columns, 0.0F);
      return;
    }
    own.weight = own.weight.from(0, first);
    own.weight.data =
        static_cast<const std::byte*>(own.weight.data) + expert * expert_stride_ * bytes_of(own.weight.dtype);
    const void* const input = static_cast<const float*>(buffers.inputs[0]) + rows.begin * own.input_stride;
    const Prepared layer = prepare_unpacked_linear(alone_, own);
    for (int64_t part = 0; part < layer->tasks; ++part) layer->run(part, {.inputs = &input, .output = output});
  }

 private:
  Range rows_of(int64_t expert, const int32_t* ends) const {
    Range rows{0, 0};
    for (int64_t each = 0; each <= expert; ++each) {
      rows = {rows.end, each < experts_ ? ends[each] : all_.rows};
      if (rows.end < rows.begin || rows.end > all_.rows)
        throw std::out_of_range("grouped_linear: the ends of the groups must rise, and lie inside the rows");
    }
    return rows;
  }

  Context alone_;
  const Linear all_;
  const int64_t experts_, expert_stride_;
  int64_t parts_ = 1;
};

class GroupedLinear final : public Operator {
 public:
  explicit GroupedLinear(Fields& fields)
      : input_(fields.tensor("inputs")), weight_(fields.constant("weight")), ends_(fields.tensor("ends")) {}

  Shape infer(const Shapes& shapes) const override {
    const Shape& input = shapes.require_floats(input_);
    const Shape& weight = shapes[weight_];
    shapes.require(input.rank() == 2 && weight.rank() == 3 && is_floating(weight.dtype) &&
                       equal(input.sizes[1], weight.sizes[1]) && at_least(weight.sizes[1], 1),
                   "input ", input, " and weight ", weight, " do not fit each other");
    shapes.require_like("ends", shapes[ends_], {Dtype::int32, {weight.sizes[0]}});
    return {Dtype::float32, {input.sizes[0], weight.sizes[2]}};
  }

  void prepare(Planner& planner) const override {
    const Tensor from = planner.read_rows(input_, 1);
    const Tensor ends = planner.read_dense(ends_, {0});
    const Tensor& to = planner.write_rows(result, 1);
    const Tensor& weight = planner[weight_];
    const Linear all{to.sizes[0],
                     from.sizes[1],
                     to.sizes[1],
                     *from.row_stride(1),
                     *to.row_stride(1),
                     {planner.data_of(weight_), weight.dtype, weight.strides[1], weight.strides[2]},
                     {}};
    planner.add({std::make_unique<Experts>(planner.context(), all, weight.sizes[0], weight.strides[0]),
                 {from.address, ends.address},
                 {},
                 {},
                 to.address});
  }

  double flops(const Planner& planner) const override {
    return 2 * static_cast<double>(planner[result].elements()) * static_cast<double>(planner[input_].sizes[1]);
  }

 private:
  const Value input_, weight_, ends_;
};

const Registration<GroupedLinear> kGroupedLinear("grouped_linear");

}  // namespace
}  // namespace torch_ext::engine
