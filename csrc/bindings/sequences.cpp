// Attention and recurrent layers as single operators.
#include <cmath>

#include "bindings/checks.h"
#include "bindings/weight_cache.h"
#include "ops/attention/attention.h"
#include "ops/recurrent/recurrent.h"

namespace torch_ext {
namespace {

bool holds(const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); }
bool is_one(const c10::SymInt& size) { return size.maybe_as_int() == 1; }

// Counted from the last dimension. One that a tensor lacks has size 1.
c10::SymInt size_from_end(const Tensor& tensor, int64_t back) {
  return back <= tensor.dim() ? tensor.sym_size(-back) : 1;
}

// With the dimensions before the heads broadcast to those of `output`, and joined.
Tensor as_batch(const Tensor& tensor, const Tensor& output) {
  std::vector<int64_t> sizes(larger(0, output.dim() - 3));
  std::copy_n(output.sizes().begin(), sizes.size(), sizes.begin());
  if (sizes.empty()) sizes.push_back(1);
  for (int64_t back = 3; back > 0; --back) sizes.push_back(size_from_end(tensor, back).expect_int());
  return tensor.expand(sizes).flatten(0, -4);
}

HeadStrides head_strides(const Tensor& batch) {
  const auto stride = [&](int64_t dim) { return batch.size(dim) == 1 ? 0 : batch.stride(dim); };
  return {stride(0), stride(1), stride(2), stride(3)};
}

SymSizes attention_sizes(const Checks& checks, const Tensor& query, const Tensor& key, const Tensor& value,
                         bool enable_gqa) {
  const auto require = [&](bool fits, const char* what) {
    TORCH_CHECK(fits, checks.op, ": ", what, ", got query ", query.sym_sizes(), ", key ", key.sym_sizes(),
                " and value ", value.sym_sizes());
  };
  require(std::min({query.dim(), key.dim(), value.dim()}) >= 2, "each needs two dimensions or more");
  require(holds(key.sym_size(-1).sym_eq(query.sym_size(-1))), "query and key must have the same last size");
  require(holds(key.sym_size(-2).sym_eq(value.sym_size(-2))), "key and value must have the same number of tokens");
  SymSizes sizes;
  for (int64_t back = std::max({query.dim(), key.dim(), value.dim()}); back > 2; --back) {
    c10::SymInt size = size_from_end(query, back);
    for (const c10::SymInt& other : {size_from_end(key, back), size_from_end(value, back)}) {
      if (back == 3 && enable_gqa) {
        require(holds(other.sym_ge(1)) && holds((size % other).sym_eq(0)),
                "the heads of key and value must divide those of query");
      } else if (!is_one(other)) {
        if (is_one(size)) size = other;
        require(holds(size.sym_eq(other)),
                "the leading sizes must broadcast; for fewer heads of keys, pass enable_gqa=True");
      }
    }
    sizes.push_back(size);
  }
  sizes.append({query.sym_size(-2), value.sym_size(-1)});
  return sizes;
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                 bool is_causal, std::optional<double> scale, bool enable_gqa) {
  const Checks checks("scaled_dot_product_attention", query);
  checks.dtype("query", query, {at::kFloat});
  checks.dtype("key", key, {at::kFloat});
  checks.dtype("value", value, {at::kFloat});
  const SymSizes sizes = attention_sizes(checks, query, key, value, enable_gqa);
  if (given(mask)) {
    checks.dtype("attn_mask", *mask, {at::kFloat, at::kBool});
    SymSizes scores = sizes;
    scores.back() = key.sym_size(-2);
    bool fits = mask->dim() <= std::ssize(scores);
    for (int64_t back = 1; fits && back <= mask->dim(); ++back)
      fits = is_one(mask->sym_size(-back)) || holds(mask->sym_size(-back).sym_eq(scores[scores.size() - back]));
    TORCH_CHECK(fits, checks.op, ": attn_mask must broadcast to ", c10::SymIntArrayRef(scores), ", got size ",
                mask->sym_sizes());
  }
  Tensor output = new_output(checks.op, query, sizes, at::kFloat);
  if (!has_work(output)) return output;

  const Tensor result = as_batch(output, output);
  const Tensor operands[] = {as_batch(query, output), as_batch(key, output), as_batch(value, output),
                             given(mask) ? as_batch(*mask, output) : result};
  const Attention problem{.batch = result.size(0),
                          .heads = result.size(1),
                          .key_heads = operands[1].size(1),
                          .value_heads = operands[2].size(1),
                          .queries = query.size(-2),
                          .keys = key.size(-2),
                          .depth = query.size(-1),
                          .value_depth = value.size(-1),
                          .query = head_strides(operands[0]),
                          .key = head_strides(operands[1]),
                          .value = head_strides(operands[2]),
                          .mask_strides = head_strides(operands[3]),
                          .output = head_strides(result),
                          .mask = !given(mask)                       ? Mask::none
                                  : mask->scalar_type() == at::kBool ? Mask::booleans
                                                                     : Mask::floats,
                          .scale = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(-1)))),
                          .causal = is_causal};
  std::array<const void*, 4> data{};
  std::ranges::transform(operands, data.begin(), [](const Tensor& each) { return each.const_data_ptr(); });
  const Context context = aten_context();
  run_layer(context, *prepare_attention(context, problem), {.inputs = data.data(), .output = output.data_ptr()});
  return output;
}

// The lists hold one tensor for each direction, and so do the states along their first dimension.
// Returns the output, the last hidden state and, in an LSTM, the last cell.
std::vector<Tensor> recurrence(at::TensorList gates, at::TensorList states, at::TensorList weights,
                               const std::optional<c10::List<Tensor>>& given_biases, bool batch_first, bool int16) {
  const std::vector<Tensor> biases = given_biases ? given_biases->vec() : std::vector<Tensor>{};
  const int64_t directions = std::ssize(gates);
  TORCH_CHECK(directions >= 1 && directions <= 2 && weights.size() == gates.size() &&
                  (biases.empty() || biases.size() == gates.size()) && !states.empty() && states.size() <= 2,
              "recurrence: gates, weights and biases must each hold one tensor or two, and so must states");
  const Checks checks("recurrence", gates[0]);
  checks.rank("each of gates", gates[0], 3, "(steps, batch, gates)");
  checks.rank("each of states", states[0], 3, "(directions, batch, size)");
  const int64_t time = batch_first ? 1 : 0;
  const c10::SymInt size = states[0].sym_size(2);
  const c10::SymInt width = size * (states.size() == 2 ? 4 : 3);
  const auto check = [&](const char* name, at::TensorList tensors, c10::SymIntArrayRef sizes) {
    for (const Tensor& tensor : tensors) {
      checks.dtype(name, tensor, {at::kFloat});
      checks.sizes(name, tensor, sizes);
    }
  };
  check("each of gates", gates, {gates[0].sym_size(0), gates[0].sym_size(1), width});
  check("each of states", states, {directions, gates[0].sym_size(1 - time), size});
  check("each of weights", weights, {width, size});
  check("each of biases", biases, {width});
  std::vector<Tensor> results{
      new_output(checks.op, gates[0], {gates[0].sym_size(0), gates[0].sym_size(1), size * directions}, at::kFloat)};
  for (const Tensor& state : states)
    results.push_back(new_output(checks.op, state, state.sym_sizes(), at::kFloat).copy_(state));
  if (!has_work(results[0])) return results;

  const int64_t hidden = size.expect_int();
  const auto strides_for = [&](int64_t row) {
    return batch_first ? SequenceStrides{row, gates[0].size(1) * row} : SequenceStrides{gates[0].size(1) * row, row};
  };
  Recurrence problem{{},
                     gates[0].size(time),
                     gates[0].size(1 - time),
                     hidden,
                     strides_for(width.expect_int()),
                     strides_for(hidden * directions),
                     int16};
  std::vector<Tensor> held;
  std::vector<std::shared_ptr<PackedWeights>> packings;
  const auto dense = [&](const Tensor& tensor) {
    return held.emplace_back(tensor.contiguous()).const_data_ptr<float>();
  };
  for (int64_t index = 0; index < directions; ++index) {
    const Tensor& weight = weights[index];
    const auto state = [&](size_t which) {
      return which < results.size() ? results[which].mutable_data_ptr<float>() + index * problem.batch * hidden
                                    : nullptr;
    };
    problem.directions.push_back({dense(gates[index]),
                                  {.data = weight.const_data_ptr(),
                                   .layout = {{weight.stride(0)}, weight.stride(1)},
                                   .kept = packings.emplace_back(packings_of(weight, {})).get()},
                                  biases.empty() ? nullptr : dense(biases[index]),
                                  state(1),
                                  state(2),
                                  results[0].mutable_data_ptr<float>() + index * hidden});
  }
  run_recurrence(aten_context(), problem);
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_operator<attention>(
      library,
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
      "bool is_causal=False, float? scale=None, bool enable_gqa=False) -> Tensor");
  define_operator<recurrence>(library,
                              "recurrence(Tensor[] gates, Tensor[] states, Tensor[] weights, Tensor[]? biases, "
                              "bool batch_first, bool int16=False) -> Tensor[]");
}

}  // namespace torch_ext
