#include "ops/pairing/pairing.h"

#include <cmath>

namespace torch_ext {
namespace {

constexpr int64_t kLine = kCacheLine / sizeof(float);
constexpr float kWidestSpread = 8;         // of a column's size from the median; its error grows by half of that
constexpr float kNegligible = 1.0F / 256;  // of a column's size; 0.3% of normal weights are below it
constexpr float kMostNegligible = 0.04F;   // of a column; with more, it may be meant to ignore some large inputs
constexpr float kLargestShare = 1.25F;     // so that no few inputs vouch for a row
constexpr float kLargestSize = 1e12F;      // of the weights, or its inverse; scales and their inverses then are normal

// That which the product of element k and the next has in the terms.
float sign_at(int64_t k, int64_t depth) {
  if (k >= depth / FloatPairs::kPeriod * FloatPairs::kPeriod || k % (FloatPairs::kPeriod / 2) != 0) return 0;
  return k % FloatPairs::kPeriod == 0 ? 1 : -1;
}

// Writes each column's term, and its root mean square; or 0 for that, if too many of its weights are negligible.
void measure(const FloatPanel& panel, float* terms, float* sizes) {
  const auto [weights, depth, width] = panel;
  std::vector<double> sums(width);
  std::vector<float> negligible(width);
  for (int64_t k = 0; k < depth; ++k) {
    const float* const row = weights + k * width;
    for (int64_t c = 0; c < width; ++c) sizes[c] += row[c] * row[c];
    if (const double sign = sign_at(k, depth); sign != 0) {
      for (int64_t c = 0; c < width; ++c) sums[c] += sign * row[c] * row[width + c];
    }
  }
  for (int64_t c = 0; c < width; ++c) sizes[c] = std::sqrt(sizes[c] / static_cast<float>(depth));
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t c = 0; c < width; ++c)
      negligible[c] += std::abs(weights[k * width + c]) < sizes[c] * kNegligible ? 1.0F : 0.0F;
  }
  for (int64_t c = 0; c < width; ++c) {
    terms[c] = static_cast<float>(sums[c]);
    if (negligible[c] > kMostNegligible * static_cast<float>(depth)) sizes[c] = 0;
  }
}

// Gives the median size, and marks the panels whose columns stray from it. It gives 0 if most do.
float choose_panels(const Panels& panels, const std::vector<float>& sizes, float* terms) {
  std::vector<float> sorted(sizes.begin(), sizes.begin() + panels.columns(panels.count() - 1).end);
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
  const float median = sorted[sorted.size() / 2];
  int64_t strays = 0;
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    const Range columns = panels.columns(panel);
    const auto [least, largest] = std::minmax_element(&sizes[columns.begin], sizes.data() + columns.end);
    if (*least * kWidestSpread >= median && *largest <= median * kWidestSpread) continue;
    terms[columns.begin] = NAN;
    ++strays;
  }
  return 2 * strays <= panels.count() && median <= kLargestSize && median >= 1 / kLargestSize ? median : 0;
}

}  // namespace

PairedColumns::PairedColumns(const Context& context, const Panels& panels, int64_t depth, PackedWeights& kept,
                             PackingKey key, const std::function<void(int64_t, float*)>& pack)
    : depth_(depth), padded_depth_(round_up(depth, kLine)), padded_columns_(panels.padded_columns()) {
  key.kernel = &context.target->common->paired;
  packing_ = kept.packing(key, [&] {
    const int64_t count = 2 * padded_depth_ + padded_columns_ + 1;
    const int64_t bytes = count * int64_t{sizeof(float)};
    const Packing made{make_buffer(bytes), bytes};
    auto* const shares = static_cast<float*>(made.memory.get());
    float* const terms = shares + 2 * padded_depth_;
    std::fill_n(shares, count, 0.0F);
    std::vector<float> sizes(padded_columns_);
    const Scratch<float> weights(depth * panels.widest());
    for (int64_t panel = 0; panel < panels.count(); ++panel) {
      const FloatPanel packed{weights.data(), depth, panels.width(panel)};
      pack(panel, weights.data());
      context.rows().weigh_rows(packed, shares);
      measure(packed, terms + panels.columns(panel).begin, &sizes[panels.columns(panel).begin]);
    }
    if (std::isnan(shares[0])) return made;  // a weight is huge or not finite
    const float to_mean_of_1 = static_cast<float>(depth) / static_cast<float>(panels.columns(panels.count() - 1).end);
    for (int64_t k = 0; k < depth; ++k) {
      shares[k] = std::min(shares[k] * to_mean_of_1, kLargestShare);
      shares[padded_depth_ + k] = sign_at(k, depth);
    }
    terms[padded_columns_] = choose_panels(panels, sizes, terms);
    return made;
  });
}

// A line leads each row, and a vector may be written from any element on. An odd count keeps rows apart in the cache.
int64_t PairedColumns::row_stride() const { return ((padded_depth_ / kLine + 2) | 1) * kLine; }

void PairedColumns::pair(const Context& context, const GemmJob<Float32>& rows, float* to, float least_density) const {
  const auto* const shares = packing_.weights<float>();
  context.target->common->paired.pair_rows(
      {&rows, shares, shares + padded_depth_, weight_size(), least_density, to + kLine, row_stride()});
}

const float* PairedColumns::terms(int64_t column) const {
  const float* const first = packing_.weights<float>() + 2 * padded_depth_ + column;
  return std::isnan(*first) ? nullptr : first;
}

PairedRows::PairedRows(const Context& context, const PairedColumns& columns, const float* data, int64_t rows)
    : context_(context), columns_(columns), data_(data), paired_(rows), plain_(rows), offsets_(rows) {
  for (int64_t row = 0, offset = 0; row < rows; ++row, offset += columns.row_stride()) {
    offsets_[paired_.count()] = offset;
    (data[offset + kLine + FloatPairs::kStep] != 0 ? paired_ : plain_).add(row);
  }
}

void PairedRows::multiply(const GemmJob<Float32>& all) const {
  if (paired_.count() == 0) return;
  GemmJob<Float32> job = paired_.of(all);
  const float* const terms = columns_.terms(job.channel);
  if (terms == nullptr) return multiply_panel(context_, job);
  ++paired_products;
  constexpr int64_t kOneRun = 0;
  job.input = data_ + kLine;
  job.input_rows = offsets_.data();
  job.runs = &kOneRun;
  job.run_count = 1;
  job.run_length = columns_.depth();
  job.cold_input = false;
  job.column_terms = terms;
  multiply_in_chunks(context_, job, context_.target->common->paired.gemm, true);
}

}  // namespace torch_ext
