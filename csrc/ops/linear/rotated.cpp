#include "ops/linear/rotated.h"

#include <cstring>
#include <numeric>

#include "base/cpu.h"
#include "ops/copy.h"
#include "ops/linear/linear.h"
#include "ops/panels.h"

namespace torch_ext {
namespace {

int32_t zero_point(const Context& context, const RotatedLinear& p) {
  return p.input == RotatedInput::bytes && !context.target->integer->signed_quads ? 128 : 0;
}

RotateJob rotation(const RotatedLinear& p, const Buffers& buffers, int64_t row, float* scratch) {
  constexpr int64_t kLargestGrouped = 32'000;  // rounding to a multiple of the multiplier adds under 500
  const bool grouped = p.input == RotatedInput::groups;
  const int64_t largest = p.input == RotatedInput::bytes ? INT8_MAX : grouped ? kLargestGrouped : INT16_MAX;
  const int64_t limit = smaller(largest, INT32_MAX / (128 * p.padded_depth()) - 1);
  return {.input = static_cast<const float*>(buffers.inputs[0]) + row * p.input_stride,
          .length = p.depth,
          .scratch = scratch,
          .limit = static_cast<float>(limit),
          .grouped = grouped};
}

// Turns the sums of some rows and columns into outputs.
void finish(const Context& context, const RotatedLinear& p, const Buffers& buffers, ScaleSumsJob job, int64_t row,
            int64_t column) {
  job.column_steps = p.weight_scale + column;
  context.rows().scale_sums(job);
  context.products<Float32>().finish(
      {reinterpret_cast<const float*>(job.sums), job.stride, job.rows, job.columns, nullptr, p.output_stride, column},
      epilogue_at(p.epilogue, buffers, row * p.output_stride));
}

// The buffer of rounded rows, each followed by its step. An odd count of lines keeps them apart in the cache.
struct RoundedLayout {
  explicit RoundedLayout(const RotatedLinear& p)
      : step(p.input == RotatedInput::groups ? p.padded_depth() / kRotationBlock * ByteGroups::kBlockBytes
                                             : p.padded_depth() * (p.input == RotatedInput::bytes ? 1 : 2)),
        row_bytes((ceil_div(step + int64_t{sizeof(float)}, kCacheLine) | 1) * kCacheLine) {}

  int64_t step, row_bytes;
};

template <class F>
class RotatedGemm final : public Layer {
  using Weight = typename F::Weight;
  static constexpr bool kGrouped = std::is_same_v<F, ByteGroups>;

 public:
  RotatedGemm(const Context& context, const RotatedLinear& linear, PackedWeights& kept)
      : context_(context), p_(linear), layout_(linear), panels_(context.products<F>(), linear.columns) {
    packing_ = kept.packing({&context.products<F>().gemm}, [&] { return packed(); });
    const double products = static_cast<double>(p_.padded_depth() * p_.columns) * static_cast<double>(p_.rows);
    threads = context.threads.worth(products / F::kUnit / context.products<F>().lanes).count;
    // A block of rows stays in L2 while all panels pass.
    row_blocks_ = ceil_div(p_.rows, larger(kFewestRows, share_of_l2(0.3) / layout_.row_bytes));
    column_blocks_ = smaller(panels_.count(), ceil_div(kTasksPerThread * threads, row_blocks_ * threads) * threads);
    tasks = row_blocks_ * column_blocks_;
    algorithm = "rotated int8 gemm";
  }

  void run(int64_t task, const Buffers& buffers) const override {
    const Range groups = even_part(ceil_div(p_.rows, tile_rows_), row_blocks_, task / column_blocks_);
    const Range rows{groups.begin * tile_rows_, smaller(p_.rows, groups.end * tile_rows_)};
    const Range own = even_part(panels_.count(), column_blocks_, task % column_blocks_);
    // Beside matrix registers, finishing the sums takes as long as making them, unless they are still in L1.
    const int64_t step = uses_matrices_ ? 2 * tile_rows_ : rows.size();
    for (int64_t panel = own.begin; panel < own.end; ++panel) {
      for (int64_t first = rows.begin; first < rows.end; first += step)
        multiply({first, smaller(rows.end, first + step)}, panel, first + step >= rows.end, buffers);
    }
  }

 private:
  static constexpr int64_t kFewestRows = 24, kTasksPerThread = 4;

  // Unless its rows do, a unit that leads each column cancels their zero point. Scales are no part of a packing, which
  // serves every layer with these integers.
  int64_t column_size() const { return p_.padded_depth() + (kGrouped ? 0 : F::kUnit); }

  void multiply(Range rows, int64_t panel, bool fetches_next, const Buffers& buffers) const {
    constexpr int64_t kOneRun = 0;
    const auto* const rounded = static_cast<const std::byte*>(buffers.inputs[0]);
    const Range columns = panels_.columns(panel);
    const int64_t width = panels_.width(panel);
    const Scratch<int64_t> offsets(2 * rows.size());
    for (int64_t row = 0; row < rows.size(); ++row)
      offsets[row] = (rows.begin + row) * layout_.row_bytes / int64_t{sizeof(typename F::KernelInput)};
    const Weight* const weights = packing_.template weights<Weight>() + columns.begin * column_size();
    GemmJob<F> job{.input = reinterpret_cast<const typename F::KernelInput*>(rounded),
                   .input_rows = offsets.data(),
                   .rows = rows.size(),
                   .runs = &kOneRun,
                   .run_count = 1,
                   .run_length = p_.padded_depth(),
                   .weights = weights,
                   .weight_stride = width * F::kUnit,
                   .columns = columns.size(),
                   .upcoming = fetches_next ? weights + width * column_size() : nullptr};
    if constexpr (kGrouped) {
      const FloatEpilogue<float> epilogue = epilogue_at(p_.epilogue, buffers);
      for (int64_t row = 0; row < rows.size(); ++row)
        offsets[rows.size() + row] = (rows.begin + row) * p_.output_stride;
      job.epilogue = &epilogue;
      job.output_rows = &offsets[rows.size()];
      job.channel = columns.begin;
      job.cold_output = true;
      job.column_steps = p_.weight_scale + columns.begin;
      context_.products<F>().gemm(job);
    } else {
      const Scratch<int32_t> sums(rows.size() * width);
      job.weights += job.weight_stride;
      job.sums = sums.data();
      job.sums_stride = width;
      multiply_panel(context_, job);
      finish(context_, p_, buffers,
             {sums.data(), width, rows.size(), columns.size(),
              reinterpret_cast<const float*>(rounded + rows.begin * layout_.row_bytes + layout_.step),
              layout_.row_bytes / int64_t{sizeof(float)}, reinterpret_cast<const int32_t*>(weights)},
             rows.begin, columns.begin);
    }
  }

  void pack_column(int64_t column, Weight* to) const {
    const int64_t depth = p_.padded_depth();
    const int8_t* const from = p_.weight + column * depth;
    if constexpr (kGrouped) {
      for (int64_t block = 0; block < depth; block += kRotationBlock) {
#pragma GCC unroll 64
        for (int place = 0; place < kRotationBlock; ++place)
          to[block + place] = from[block + F::value_at(place)] + F::kWeightZero;
      }
    } else {
      const int32_t offset = -zero_point(context_, p_) * std::accumulate(from, from + depth, 0);
      std::memcpy(to, &offset, sizeof(offset));
      std::copy_n(from, depth, to + F::kUnit);
    }
  }

  Packing packed() const {
    const int64_t size = column_size(), count = panels_.padded_columns() * size;
    const int64_t bytes = count * int64_t{sizeof(Weight)};
    const Buffer memory = make_buffer(bytes);
    context_.threads.worth(static_cast<double>(count) / 8).split(panels_.count(), [&](Range own) {
      const Scratch<Weight> rows(panels_.widest() * size);
      for (int64_t panel = own.begin; panel < own.end; ++panel) {
        const Range columns = panels_.columns(panel);
        const int64_t width = panels_.width(panel);
        for (int64_t c = 0; c < columns.size(); ++c) pack_column(columns.begin + c, &rows[c * size]);
        std::fill(&rows[columns.size() * size], &rows[width * size], 0);
        transpose<int32_t>(
            context_, {rows.data(), size / F::kUnit, static_cast<Weight*>(memory.get()) + columns.begin * size, width,
                       width, size / F::kUnit});
      }
    });
    return {memory, bytes};
  }

  const Context context_;
  const RotatedLinear p_;
  const RoundedLayout layout_;
  const Panels panels_;
  const bool uses_matrices_ = std::is_same_v<F, ByteQuads> && context_.target->matrix != nullptr;
  const int64_t tile_rows_ = uses_matrices_ ? 32 : 6;
  Packing packing_;
  int64_t row_blocks_ = 1, column_blocks_ = 1;
};

}  // namespace

RotatedInput choose_input(const Context& context, const RotatedLinear& p, bool has_long_tails, PackedWeights& kept) {
  // An output head's error goes straight into the logits, and it mostly gets too few rows for 16 bits to cost anything.
  constexpr int64_t kSmallestVocabulary = 30'000;
  const IntegerKernels& kernels = *context.target->integer;
  if (kernels.quads.gemm != nullptr) return has_long_tails ? RotatedInput::int16 : RotatedInput::bytes;
  if (p.columns >= kSmallestVocabulary) return RotatedInput::int16;
  const auto& fit = kernels.saturating.fit_short_sums;
  const bool fits = fit != nullptr && kept.verdict({&fit}, [&] { return fit(p.weight, p.columns * p.padded_depth()); });
  return fits ? RotatedInput::groups : RotatedInput::int16;
}

// With more rows than this, widening the weights takes longer than reading them.
bool suits_rotated_matvec(const RotatedLinear& p) {
  constexpr int64_t kMostGroupedRows = 4;
  return p.rows <= (p.input == RotatedInput::groups ? kMostGroupedRows : kMostMatvecRows);
}

// Each task rounds the rows for itself, which takes less time than to wait for another thread.
Prepared prepare_rotated_matvec(const Context& context, const RotatedLinear& p) {
  return matvec_layer(
      context, "rotated int8 matvec", p.columns, p.padded_depth(), [context, p](Range columns, const Buffers& buffers) {
        const int64_t depth = p.padded_depth();
        const int64_t stride = round_up(columns.size(), kMatvecUnit);
        const Scratch<float> floats(depth + p.rows);
        const Scratch<int16_t> rounded(p.rows * depth);
        const Scratch<int32_t> sums(p.rows * stride);
        for (int64_t row = 0; row < p.rows; ++row) {
          RotateJob job = rotation(p, buffers, row, floats.data());
          job.halves = &rounded[row * depth];
          floats[depth + row] = context.rows().rotate_and_round(job);
        }
        context.target->integer->int8_matvec(
            {rounded.data(), p.rows, p.weight + columns.begin * depth, depth, columns.size(), sums.data(), stride});
        finish(context, p, buffers, {sums.data(), stride, p.rows, columns.size(), &floats[depth], 1}, 0, columns.begin);
      });
}

int64_t rounded_bytes(const RotatedLinear& linear) {
  return checked_product(linear.rows, RoundedLayout(linear).row_bytes);
}

Prepared prepare_row_rounding(const Context& context, const RotatedLinear& p) {
  constexpr double kCost = 10;  // vector operations for each vector
  const double work = static_cast<double>(p.rows * p.padded_depth()) * kCost / context.products<Float32>().lanes;
  return split_layer(context, "rotate and round", p.rows, work, [context, p](Range rows, const Buffers& buffers) {
    const RoundedLayout layout(p);
    const Scratch<float> floats(p.padded_depth());
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      RotateJob job = rotation(p, buffers, row, floats.data());
      uint8_t* const to = static_cast<uint8_t*>(buffers.output) + row * layout.row_bytes;
      job.halves = reinterpret_cast<int16_t*>(to);
      job.bytes = p.input != RotatedInput::int16 ? to : nullptr;
      job.zero_point = zero_point(context, p);
      *reinterpret_cast<float*>(to + layout.step) = context.rows().rotate_and_round(job);
    }
  });
}

Prepared prepare_rotated_gemm(const Context& context, const RotatedLinear& linear, PackedWeights& kept) {
  if (linear.input == RotatedInput::groups) return std::make_unique<RotatedGemm<ByteGroups>>(context, linear, kept);
  if (linear.input == RotatedInput::bytes) return std::make_unique<RotatedGemm<ByteQuads>>(context, linear, kept);
  return std::make_unique<RotatedGemm<Int16Pairs>>(context, linear, kept);
}

}  // namespace torch_ext
