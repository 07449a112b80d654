#include "ops/attention/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "base/memory.h"
#include "ops/half_floats.h"
#include "ops/rounding/bfloat16_matrix.h"
#include "ops/rounding/rounded_matrix.h"

namespace torch_ext {
namespace {

// These are fixed, so that no blocking changes a bit.
constexpr int64_t kMostKeys = 320;  // of a block; its keys, values and scores stay in L2
static_assert(kMostKeys <= kLongestSection, "a causal mask shortens the run of a block, which only one section allows");
constexpr int64_t kScoreRows = 48;  // that are scored at a time
constexpr int64_t kFewQueries = 8;  // packing would cost them more than it saves
constexpr int64_t kOneRun = 0;
constexpr int64_t kLine = kCacheLine / sizeof(float);

// Of a task, which packs each block of keys once. Their queries and sums stay in L2.
int64_t most_rows() { return share_of_l2(0.75) / 1024; }

// Some queries of one head, with their running maxima and sums.
class Task {
 public:
  Task(const Context& context, const Attention& problem, const Buffers& buffers, int64_t sample, int64_t head,
       Range rows)
      : context_(context),
        kernels_(context.products<Float32>()),
        p_(problem),
        buffers_(buffers),
        sample_(sample),
        head_(head),
        rows_(rows),
        value_panels_(kernels_, p_.value_depth),
        block_(round_up(ceil_div(p_.keys, larger(1, ceil_div(p_.keys, kMostKeys))), kLine)),
        score_stride_((block_ / kLine | 1) * kLine),
        sums_stride_(value_panels_.padded_columns()),
        queries_(rows.size() * p_.depth),
        keys_(block_ * p_.depth),
        values_(block_ * sums_stride_),
        scores_(kScoreRows * score_stride_),
        mask_(p_.mask == Mask::none ? 0 : kScoreRows * block_),
        sums_(rows.size() * sums_stride_),
        peaks_(rows.size()),
        totals_(rows.size()),
        offsets_(2 * kScoreRows) {
    scale_queries();
    std::fill_n(sums_.data(), rows.size() * sums_stride_, 0.0F);
    std::fill_n(peaks_.data(), rows.size(), -INFINITY);
    std::fill_n(totals_.data(), rows.size(), 0.0F);
    for (int64_t row = 0; row < kScoreRows; ++row) {
      offsets_[row] = row * p_.depth;
      offsets_[kScoreRows + row] = row * score_stride_;
    }
    if (is_few()) return;
    if (p_.int16) {
      rounded_keys_.emplace(context, p_.depth, block_);
      rounded_values_.emplace(context, block_, sums_stride_);
    } else if (p_.bfloat16) {
      bfloat16_keys_.emplace(context, p_.depth, block_);
      bfloat16_values_.emplace(context, block_, sums_stride_);
    }
  }

  void run() {
    for (int64_t first = 0; first < (p_.causal ? smaller(p_.keys, rows_.end) : p_.keys); first += block_) {
      const Range keys{first, smaller(p_.keys, first + block_)};
      if (!is_few()) pack_keys(keys);
      if (!reads_values_in_place()) pack_values(keys);
      for (int64_t top = rows_.begin; top < rows_.end; top += kScoreRows) {
        const Range rows{top, smaller(rows_.end, top + kScoreRows)};
        const int64_t seen = (p_.causal ? smaller(keys.end, rows.end) : keys.end) - first;
        if (seen <= 0) continue;
        is_few() ? score_in_place(rows, {first, first + seen}) : score(rows, keys, seen);
        weigh(rows, {first, first + seen});
        add_values(rows, keys, seen);
      }
    }
    normalize();
  }

 private:
  bool is_few() const { return p_.queries <= kFewQueries; }
  bool reads_values_in_place() const {
    return is_few() && p_.value.column == 1 && sums_stride_ == p_.value_depth && p_.value_dtype == Dtype::float32;
  }

  // Tokens by columns.
  FloatMatrix input(int index, const HeadStrides& strides, Dtype dtype, int64_t heads, int64_t token) const {
    const int64_t first = strides.at(sample_, head_ / (p_.heads / heads), token);
    return {static_cast<const std::byte*>(buffers_.inputs[index]) + first * bytes_of(dtype), dtype, strides.token,
            strides.column};
  }
  FloatMatrix keys_from(int64_t token) const { return input(1, p_.key, p_.key_dtype, p_.key_heads, token); }
  FloatMatrix values_from(int64_t token) const { return input(2, p_.value, p_.value_dtype, p_.value_heads, token); }

  void scale_queries() const {
    Strided<const float> from{static_cast<const float*>(buffers_.inputs[0]) + p_.query.at(sample_, head_, rows_.begin),
                              p_.query.token, p_.query.column};
    if (from.column_stride != 1) {
      copy_matrix<float>(context_, from, {queries_.data(), p_.depth, 1}, rows_.size(), p_.depth);
      from = {queries_.data(), p_.depth, 1};
    }
    context_.rows().elementwise({.operands = {{from.data, from.row_stride}, {&p_.scale, 0, true}},
                                 .function = Function::multiply,
                                 .output = queries_.data(),
                                 .output_stride = p_.depth,
                                 .rows = rows_.size(),
                                 .columns = p_.depth});
  }

  void normalize() const {
    const bool empty_is_zero = !p_.decomposed || p_.keys == 0;
    for (int64_t row = 0; row < rows_.size(); ++row)
      totals_[row] = totals_[row] == 0 && empty_is_zero ? 0 : 1 / totals_[row];
    context_.rows().elementwise(
        {.operands = {{sums_.data(), sums_stride_}, {totals_.data(), 1, true}},
         .function = Function::multiply,
         .output = static_cast<float*>(buffers_.output) + p_.output.at(sample_, head_, rows_.begin),
         .output_stride = p_.output.token,
         .rows = rows_.size(),
         .columns = p_.value_depth});
  }

  void pack_keys(Range keys) {
    const Panels panels(kernels_, keys.size());
    if (bfloat16_keys_) return bfloat16_keys_->fill(panels, keys_from(keys.begin).transposed(), p_.depth);
    pack_panels(context_, panels, keys_from(keys.begin).transposed(), p_.depth, keys_.data());
    if (rounded_keys_) rounded_keys_->fill(panels, keys_.data(), p_.depth);
  }

  void pack_values(Range keys) {
    const int64_t end = p_.causal ? smaller(keys.end, rows_.end) : keys.end;  // an odd last value pairs with zeros
    if (bfloat16_values_) return bfloat16_values_->fill(value_panels_, values_from(keys.begin), end - keys.begin);
    pack_panels(context_, value_panels_, values_from(keys.begin), keys.size(), values_.data());
    if (rounded_values_) rounded_values_->fill(value_panels_, values_.data(), keys.size());
  }

  void score(Range rows, Range keys, int64_t seen) const {
    const Panels panels(kernels_, keys.size());
    GemmJob<Float32> job{.input = &queries_[(rows.begin - rows_.begin) * p_.depth],
                         .input_rows = offsets_.data(),
                         .rows = rows.size(),
                         .runs = &kOneRun,
                         .run_count = 1,
                         .run_length = p_.depth,
                         .columns = seen,
                         .sums = scores_.data(),
                         .sums_stride = score_stride_};
    if (bfloat16_keys_) return bfloat16_keys_->multiply(panels, job, p_.depth);
    if (rounded_keys_ && rounded_keys_->multiply(panels, job, RoundedMatrix::Left::queries)) return;
    for (int64_t panel = 0; panel < panels.count() && panels.columns(panel).begin < seen; ++panel) {
      job.weights = &keys_[panels.columns(panel).begin * p_.depth];
      job.weight_stride = panels.width(panel);
      job.columns = panels.columns(panel).size();
      multiply_in_chunks(context_, job, kernels_.gemm);
      job.sums += job.columns;
    }
  }

  void score_in_place(Range rows, Range keys) const {
    FloatMatrix matrix = keys_from(keys.begin);
    if (matrix.column_stride != 1) {
      widen_matrix(context_, matrix, keys_.data(), p_.depth, keys.size(), p_.depth);
      matrix = {keys_.data(), Dtype::float32, p_.depth};
    }
    context_.rows().matvec_by_dots({queries_.data(), p_.depth, rows.size(), matrix.data, float_type(matrix.dtype),
                                    matrix.row_stride, p_.depth, keys.size(), scores_.data(), score_stride_});
  }

  // With adjacent keys.
  template <class T>
  Strided<const void> mask_of(Range rows, Range keys) const {
    const HeadStrides& strides = p_.mask_strides;
    const int64_t first = strides.at(sample_, head_, rows.begin) + keys.begin * strides.column;
    const Strided<const T> given{static_cast<const T*>(buffers_.inputs[3]) + first, strides.token, strides.column};
    if (strides.column == 1) return {given.data, strides.token, 1};
    T* const copy = reinterpret_cast<T*>(mask_.data());
    const int64_t count = strides.token == 0 ? 1 : rows.size();
    if (strides.column == 0) {
      for (int64_t row = 0; row < count; ++row)
        std::fill_n(copy + row * block_, keys.size(), given.data[row * strides.token]);
    } else {
      copy_matrix<T>(context_, given, {copy, block_, 1}, count, keys.size());
    }
    return {copy, count == 1 ? 0 : block_, 1};
  }

  void weigh(Range rows, Range keys) const {
    const int64_t own = rows.begin - rows_.begin;
    Strided<const void> mask{};
    if (p_.mask != Mask::none)
      mask = p_.mask == Mask::floats ? mask_of<float>(rows, keys) : mask_of<uint8_t>(rows, keys);
    context_.rows().weigh_scores({.scores = scores_.data(),
                                  .stride = score_stride_,
                                  .rows = rows.size(),
                                  .keys = keys.size(),
                                  .visible = p_.causal ? rows.begin + 1 - keys.begin : keys.size(),
                                  .mask_type = p_.mask,
                                  .mask = mask.data,
                                  .mask_stride = mask.row_stride,
                                  .booleans_hide = p_.decomposed,
                                  .peaks = &peaks_[own],
                                  .totals = &totals_[own],
                                  .sums = &sums_[own * sums_stride_],
                                  .sums_stride = sums_stride_});
  }

  void add_values(Range rows, Range keys, int64_t seen) const {
    GemmJob<Float32> job{.input = scores_.data(),
                         .input_rows = &offsets_[kScoreRows],
                         .rows = rows.size(),
                         .runs = &kOneRun,
                         .run_count = 1,
                         .run_length = seen,
                         .columns = p_.value_depth,
                         .sums = &sums_[(rows.begin - rows_.begin) * sums_stride_],
                         .sums_stride = sums_stride_,
                         .add_sums = true};
    if (bfloat16_values_) return bfloat16_values_->multiply(value_panels_, job, score_stride_);
    const bool rounds = rounded_values_ && ((p_.mask == Mask::none && !p_.causal) || rounded_values_->is_even());
    if (rounds && rounded_values_->multiply(value_panels_, job, RoundedMatrix::Left::probabilities)) return;
    const bool in_place = reads_values_in_place();
    for (int64_t panel = 0; panel < value_panels_.count(); ++panel) {
      const Range columns = value_panels_.columns(panel);
      job.weights = in_place ? static_cast<const float*>(values_from(keys.begin).data) + columns.begin
                             : &values_[columns.begin * keys.size()];
      job.weight_stride = in_place ? p_.value.token : value_panels_.width(panel);
      job.columns = columns.size();
      kernels_.gemm(job);
      job.sums += job.columns;
    }
  }

  const Context& context_;
  const ProductKernels<Float32>& kernels_;
  const Attention& p_;
  const Buffers& buffers_;
  const int64_t sample_, head_;
  const Range rows_;
  const Panels value_panels_;
  const int64_t block_, score_stride_, sums_stride_;
  const Scratch<float> queries_, keys_, values_, scores_, mask_, sums_, peaks_, totals_;
  const Scratch<int64_t> offsets_;  // of the rows of queries, and then of scores
  std::optional<RoundedMatrix> rounded_keys_, rounded_values_;
  std::optional<Bfloat16Matrix> bfloat16_keys_, bfloat16_values_;
};

class AttentionLayer final : public Layer {
 public:
  AttentionLayer(const Context& context, const Attention& problem) : context_(context), problem_(problem) {
    const int64_t heads = problem.batch * problem.heads;
    const double products = static_cast<double>(heads * (problem.queries + kFewQueries)) *
                            static_cast<double>(problem.keys) *
                            static_cast<double>(problem.depth + problem.value_depth);
    threads = context.threads.worth(products / context.products<Float32>().lanes).count;
    parts_ = ceil_div(problem.queries, most_rows());
    if (heads * parts_ < 8 * threads && heads * parts_ % threads != 0)
      parts_ = smaller(round_up(parts_, threads), ceil_div(problem.queries, kScoreRows));
    tasks = heads * parts_;
    algorithm = problem.bfloat16 ? "bfloat16 attention" : "attention";
    int16 = problem.int16;
  }

  void run(int64_t task, const Buffers& buffers) const override {
    const int64_t sample = task / parts_ / problem_.heads;
    if (problem_.packed_tokens == 0) return run_part(problem_, buffers, sample, task);
    const int64_t* const span = static_cast<const int64_t*>(buffers.inputs[4]) + 3 * sample;
    const auto [row, position, count] = std::array{span[0], span[1], span[2]};
    Attention p = problem_;
    if (std::min({row, position, count}) < 0 || row > p.packed_tokens - count || position > p.keys - count)
      throw std::out_of_range("a span of attention lies outside its keys or its mask");
    const auto moved = [&](int input, int64_t elements, Dtype dtype) -> const void* {
      return static_cast<const std::byte*>(buffers.inputs[input]) + elements * bytes_of(dtype);
    };
    const int64_t query_row = p.packed_queries ? row : 0;
    const int64_t in_mask = position * (p.mask_strides.column + (p.packed_queries ? p.mask_strides.token : 0));
    const std::array inputs{moved(0, query_row * p.query.token, Dtype::float32),
                            moved(1, row * p.key.token, p.key_dtype), moved(2, row * p.value.token, p.value_dtype),
                            moved(3, in_mask, p.mask == Mask::floats ? Dtype::float32 : Dtype::boolean)};
    p.keys = count;
    if (p.packed_queries) p.queries = count;
    run_part(p, {.inputs = inputs.data(), .output = static_cast<float*>(buffers.output) + query_row * p.output.token},
             sample, task);
  }

 private:
  void run_part(const Attention& p, const Buffers& buffers, int64_t sample, int64_t task) const {
    const Range own = even_part(ceil_div(p.queries, kScoreRows), parts_, task % parts_);
    const Range rows{own.begin * kScoreRows, smaller(p.queries, own.end * kScoreRows)};
    if (rows.size() > 0) Task(context_, p, buffers, sample, task / parts_ % p.heads, rows).run();
  }

  const Context context_;
  const Attention problem_;
  int64_t parts_ = 1;  // of a head's queries
};

// In vector multiplies, for a vector of scores.
bool gains_from_int16(const Context& context, const Attention& p) {
  constexpr double kScoreCost = 10;   // to turn it into floats, and to round its weights
  constexpr double kMatrixCost = 30;  // to balance and round a vector of keys or values
  constexpr double kRowCost = 60;     // to round a query, and to finish its sums
  if (p.queries <= kFewQueries || std::min({p.keys, p.depth, p.value_depth}) == 0) return false;
  if (context.forced_algorithm != nullptr) return true;
  const auto depth = static_cast<double>(p.depth + p.value_depth);
  const auto vectors = static_cast<double>(ceil_div(smaller(p.keys, kMostKeys), context.products<Float32>().lanes));
  const double extra = kScoreCost + kMatrixCost * depth / static_cast<double>(smaller(p.queries, most_rows()));
  return depth * context.target->pair_cost / 2 + extra + kRowCost / vectors < depth;
}

bool gains_from_bfloat16(const Context& context, const Attention& p) {
  constexpr int64_t kShortestSide = 32;  // a shorter one leaves a matrix register mostly empty
  return context.multiplies_bfloat16() && p.key_dtype != Dtype::float16 && p.value_dtype != Dtype::float16 &&
         std::min({p.queries, p.keys, p.depth, p.value_depth}) >= kShortestSide;
}

// In a decoding step, the heads that share their keys become the queries of one head, which reads those keys once.
Attention with_groups_as_queries(Attention p) {
  if (p.queries != 1 || p.packed_queries || p.causal || p.key_heads != p.value_heads || p.heads == 0) return p;
  p.queries = p.heads / p.key_heads;
  p.heads = p.key_heads;
  for (HeadStrides* strides : {&p.query, &p.mask_strides, &p.output})
    strides->token = std::exchange(strides->head, strides->head * p.queries);
  return p;
}

}  // namespace

Prepared prepare_attention(const Context& context, Attention attention) {
  attention = with_groups_as_queries(attention);
  attention.bfloat16 = attention.bfloat16 && !attention.int16 && gains_from_bfloat16(context, attention);
  attention.int16 = attention.int16 && gains_from_int16(context, attention);
  return std::make_unique<AttentionLayer>(context, attention);
}

}  // namespace torch_ext
