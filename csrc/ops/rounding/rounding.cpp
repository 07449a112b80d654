#include "ops/rounding/rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace torch_ext {
namespace {

constexpr int64_t kLine = kCacheLine / sizeof(int16_t);
constexpr int64_t kDenseLead = 8;
static_assert(kDenseLead >= -Rounded::kFits);
constexpr float kLeastFactor = 1e-9F;  // of a balance; squares of less could be subnormal, and slow
constexpr float kUsualSpread = 16;     // of a share, either way from the median
constexpr int64_t kFewestPairedColumns = 48;

// Paired weights are held to 15 bits, which costs a shorter section some of its precision.
bool may_be_paired(const Context& context, const Sections& sections) {
  constexpr int64_t kShortestSection = 96;
  return context.pairs_products() && sections.length() >= kShortestSection;
}

bool is_paired(const Context& context, const Sections& sections, int64_t columns) {
  return may_be_paired(context, sections) && context.target->integer->paired.rounded_gemm != nullptr &&
         columns >= kFewestPairedColumns;
}

}  // namespace

Sections::Sections(int64_t run_length)
    : run_length_(run_length),
      count_(ceil_div(run_length, kLongestSection)),
      length_(round_up(ceil_div(run_length, count_), count_ == 1 ? Rounded::kUnit : kLine / 2)) {}

// The kernel stores up to a line at once.
int64_t Sections::dense_length() const { return kDenseLead + round_up(length_, kLine); }

// Were all inputs of one size, the root of its share would be each one's best factor. Where a share is far from the
// others, its input is likelier to be as far off the other way.
void finish_balance(float* balance, int64_t run_length) {
  if (std::isnan(balance[0])) return std::fill(balance, balance + 2 * run_length, NAN);  // it spoils every row
  const float largest = std::max(*std::max_element(balance, balance + run_length), kLeastFactor);
  float* const sorted = balance + run_length;
  for (int64_t k = 0; k < run_length; ++k) sorted[k] = balance[k] = std::max(balance[k] / largest, kLeastFactor);
  std::nth_element(sorted, sorted + run_length / 2, sorted + run_length);
  const float median = sorted[run_length / 2];
  for (int64_t k = 0; k < run_length; ++k) {
    balance[k] /= std::sqrt(std::clamp(balance[k] / median, 1 / kUsualSpread, kUsualSpread));
    balance[run_length + k] = 1 / balance[k];
  }
}

void round_panel(const Context& context, const Sections& sections, const float* weights, int64_t width,
                 const float* balance, int16_t* to) {
  for (int64_t index = 0; index < sections.count(); ++index) {
    const Range part = sections.part(index);
    context.rows().round_columns({{weights + part.begin * width, part.size(), width},
                                  sections.length(),
                                  balance + sections.run_length() + part.begin,
                                  to + index * sections.packed_length() * width,
                                  may_be_paired(context, sections)});
  }
}

// A row starts at a cache line, and what leads it ends the line before.
RoundedRows::RoundedRows(const Context& context, const Sections& sections, int64_t columns, int64_t rows, int64_t runs)
    : context_(context),
      sections_(sections),
      paired_(is_paired(context, sections, columns)),
      rows_(rows),
      section_count_(runs * sections.count()),
      row_stride_(round_up(sections.length(), kLine) + kLine),
      section_stride_(rows * row_stride_),
      memory_(checked_product(section_count_, section_stride_)),
      first_(&memory_[kLine]),
      offsets_(rows + section_count_) {
  list_offsets();
}

RoundedRows::RoundedRows(const Context& context, const Sections& sections, int64_t columns, int64_t rows,
                         std::byte* tensor)
    : context_(context),
      sections_(sections),
      paired_(is_paired(context, sections, columns)),
      rows_(rows),
      section_count_(sections.count()),
      row_stride_(sections.count() * sections.dense_length()),
      section_stride_(sections.dense_length()),
      memory_(0),
      first_(reinterpret_cast<int16_t*>(tensor) + kDenseLead),
      offsets_(rows + section_count_) {
  list_offsets();
}

void RoundedRows::list_offsets() const {
  for (int64_t row = 0; row < rows_; ++row) offsets_[row] = row * row_stride_;
  for (int64_t section = 0; section < section_count_; ++section) offsets_[rows_ + section] = section * section_stride_;
}

bool RoundedRows::fill(Range rows, int64_t run, const float* input, const int64_t* offsets, const float* balance,
                       bool are_probabilities) const {
  bool ordinary = true;
  for (int64_t index = 0; index < sections_.count(); ++index) {
    const Range part = sections_.part(index);
    const int64_t first = (run * sections_.count() + index) * section_stride() + rows.begin * row_stride_;
    ordinary &=
        context_.rows().round_rows({input + part.begin, offsets, rows.size(), part.size(), sections_.length(),
                                    balance + part.begin, first_ + first, row_stride_, are_probabilities, paired_});
  }
  return ordinary;
}

float RoundedRows::step(int64_t row, int64_t section) const {
  float step = 0;
  std::memcpy(&step, &first_[section * section_stride() + row * row_stride_ + Rounded::kStep], sizeof(step));
  return step;
}

bool RoundedRows::is_spoiled(int64_t row) const {
  for (int64_t section = 0; section < section_count_; ++section) {
    if (std::isnan(step(row, section))) return true;
  }
  return false;
}

float RoundedRows::largest_step() const {
  float largest = 0;
  for (int64_t section = 0; section < section_count_; ++section) {
    for (int64_t row = 0; row < rows_; ++row) largest = std::max(largest, step(row, section));
  }
  return largest;
}

GemmJob<Rounded> RoundedRows::job(const GemmJob<Float32>& like, const int16_t* weights) const {
  return {.input = first_,
          .input_rows = offsets_.data(),
          .rows = rows_,
          .runs = &offsets_[rows_],
          .run_count = section_count_,
          .run_length = sections_.length(),
          .weights = weights,
          .weight_stride = like.weight_stride * Rounded::kUnit,
          .columns = like.columns,
          .upcoming = like.upcoming,
          .sums = like.sums,
          .sums_stride = like.sums_stride,
          .add_sums = like.add_sums,
          .epilogue = like.epilogue,
          .output_rows = like.output_rows,
          .channel = like.channel,
          .cold_output = like.cold_output};
}

void RoundedRows::multiply(const GemmJob<Rounded>& job) const {
  const IntegerKernels& kernels = *context_.target->integer;
  multiply_in_chunks(context_, job, paired_ ? kernels.paired.rounded_gemm : kernels.rounded_gemm, paired_);
}

}  // namespace torch_ext
