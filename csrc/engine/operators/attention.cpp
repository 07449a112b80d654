// Query, key, value and the result are batch x heads x tokens x depth. With `spans`, keys and values are those of a
// batch of one, which holds some tokens of each sample. With `packed_queries`, so are the queries and the result.
#include "ops/attention/attention.h"

#include "engine/planner.h"

namespace torch_ext::engine {
namespace {

class AttentionOperator final : public Operator {
 public:
  explicit AttentionOperator(Fields& fields)
      : inputs_(fields.tensors("inputs", 3)),
        mask_(fields.optional_tensor("mask")),
        spans_(fields.optional_tensor("spans")),
        factor_(fields.real("factor")),
        causal_(fields.flag("causal")),
        decomposed_(fields.flag("decomposed")),
        int16_(fields.flag("int16")),
        bfloat16_(fields.flag("bfloat16")),
        packed_queries_(spans_ != kNone && fields.flag("packed_queries")) {
    if (spans_ != kNone && (mask_ == kNone || (causal_ && !packed_queries_)))
      fields.fail("spans need a mask, and with causal they need packed_queries");
  }

  Shape infer(const Shapes& shapes) const override {
    const Sizes& q = shapes.require_floats(inputs_[0]).sizes;
    const Sizes& k = shapes[inputs_[1]].sizes;
    const Sizes& v = shapes[inputs_[2]].sizes;
    const auto serves_query = [&](Value value) {
      const auto& [dtype, sizes] = shapes[value];
      return is_floating(dtype) && sizes.size() == 4 && (sizes[0].known() == 1 || equal(sizes[0], q[0])) &&
             at_least(sizes[1], 1) && equal(q[1] % sizes[1], 0);
    };
    shapes.require(
        q.size() == 4 && serves_query(inputs_[1]) && serves_query(inputs_[2]) && equal(k[3], q[3]) && equal(k[2], v[2]),
        "query ", shapes[inputs_[0]], ", key ", shapes[inputs_[1]], " and value ", shapes[inputs_[2]],
        " do not fit each other");
    if (mask_ != kNone) {
      const Shape& mask = shapes[mask_];
      const Shape scores{mask.dtype, spans_ == kNone ? Sizes{q[0], q[1], q[2], k[2]} : padded_scores(shapes)};
      shapes.require(mask.dtype == Dtype::float32 || mask.dtype == Dtype::boolean,
                     "mask must have dtype float32 or bool");
      shapes.require_like("the broadcast mask", {mask.dtype, shapes.broadcast(scores.sizes, mask.sizes)}, scores);
    }
    return {Dtype::float32, {q[0], q[1], q[2], v[3]}};
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, heads_side_by_side());
  }

  void prepare(Planner& planner) const override {
    Stage stage;
    const auto connect = [&](Value value) {
      stage.inputs.push_back(planner.read(value).address);
      return head_strides(planner[value]);
    };
    const Tensor& key = planner[inputs_[1]];
    const Tensor& value = planner[inputs_[2]];
    const Dims sizes = planner[result].sizes;
    Attention problem{.batch = sizes[0],
                      .heads = sizes[1],
                      .key_heads = key.sizes[1],
                      .value_heads = value.sizes[1],
                      .queries = sizes[2],
                      .keys = key.sizes[2],
                      .depth = key.sizes[3],
                      .value_depth = sizes[3],
                      .query = connect(inputs_[0]),
                      .key = connect(inputs_[1]),
                      .value = connect(inputs_[2]),
                      .mask_strides = mask_ == kNone ? HeadStrides{} : connect(mask_),
                      .output = {},
                      .key_dtype = key.dtype,
                      .value_dtype = value.dtype,
                      .scale = static_cast<float>(factor_),
                      .causal = causal_,
                      .decomposed = decomposed_,
                      .int16 = int16_,
                      .bfloat16 = bfloat16_};
    if (spans_ != kNone && problem.keys > 0) {
      stage.inputs.push_back(planner.read_dense(spans_, contiguous_order(2)).address);
      problem.batch = planner[spans_].sizes[0];
      problem.packed_tokens = std::exchange(problem.keys, planner[mask_].sizes[3]);
      problem.packed_queries = packed_queries_;
      if (packed_queries_) problem.queries = problem.keys;
    }
    if (mask_ != kNone) problem.mask = planner[mask_].dtype == Dtype::boolean ? Mask::booleans : Mask::floats;
    const std::optional<Tensor> home = planner.home(result);
    const Tensor& own =
        home && home->strides[3] == 1 ? planner.write(result) : planner.write_dense(result, heads_side_by_side());
    problem.output = head_strides(own);
    stage.output = own.address;
    stage.layer = prepare_attention(planner.context(), problem);
    planner.add(std::move(stage));
  }

  double flops(const Planner& planner) const override {
    const auto columns = static_cast<double>(planner[inputs_[0]].elements() + planner[result].elements());
    const int64_t samples = spans_ == kNone ? 1 : larger(1, planner[spans_].sizes[0]);
    return columns * static_cast<double>(ceil_div(planner[inputs_[1]].sizes[2], samples)) * (causal_ ? 1 : 2);
  }

 private:
  Sizes padded_scores(const Shapes& shapes) const {
    const Shape &spans = shapes[spans_], &mask = shapes[mask_];
    const Sizes &q = shapes[inputs_[0]].sizes, &k = shapes[inputs_[1]].sizes;
    shapes.require(spans.dtype == Dtype::int64 && spans.rank() == 2 && equal(spans.sizes[1], 3) && mask.rank() == 4,
                   "spans must be int64 [batch, 3] beside a mask of 4 dimensions, got ", spans, " and ", mask);
    shapes.require(equal(k[0], 1) && equal(shapes[inputs_[2]].sizes[0], 1) &&
                       (packed_queries_ ? equal(q[0], 1) && equal(q[2], k[2]) : equal(q[0], spans.sizes[0])),
                   "query ", q, " and key ", k, " do not fit spans of ", spans);
    return {spans.sizes[0], q[1], packed_queries_ ? mask.sizes[3] : q[2], mask.sizes[3]};
  }

  // As the linear layer after it reads them.
  static Dims heads_side_by_side() { return {0, 2, 1, 3}; }

  static HeadStrides head_strides(const Tensor& tensor) {
    const Dims strides = tensor.broadcast_strides(4);
    return {strides[0], strides[1], strides[2], strides[3]};
  }

  const Values inputs_;
  const Value mask_, spans_;
  const double factor_;
  const bool causal_, decomposed_, int16_, bfloat16_, packed_queries_;
};

const Registration<AttentionOperator> kAttention("attention");

}  // namespace
}  // namespace torch_ext::engine
