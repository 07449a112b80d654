#include "ops/linear/rotated.h"

#include <numeric>

#include "base/cpu.h"
#include "ops/copy.h"
#include "ops/linear/linear.h"
#include "ops/panels.h"

namespace torch_ext {
namespace {

// Without a dot product of bytes, 16-bit activations cost no more than 8-bit ones.
bool uses_quads(const Context& context, const RotatedLinear& p) {
  return !p.int16 && context.target->integer->quads.gemm != nullptr;
}
int32_t zero_point(const Context& context, const RotatedLinear& p) {
  return uses_quads(context, p) && !context.target->integer->signed_quads ? 128 : 0;
}

RotateJob rotation(const Context& context, const RotatedLinear& p, const Buffers& buffers, int64_t row,
                   float* scratch) {
  const int64_t limit =
      uses_quads(context, p) ? INT8_MAX : smaller(INT16_MAX, INT32_MAX / (128 * p.padded_depth()) - 1);
  return {.input = static_cast<const float*>(buffers.inputs[0]) + row * p.input_stride,
          .length = p.depth,
          .scratch = scratch,
          .limit = static_cast<float>(limit)};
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

// The buffer of rounded rows: their steps, and then the rows. An odd count of lines keeps those apart in the cache.
struct RoundedLayout {
  RoundedLayout(const Context& context, const RotatedLinear& p)
      : first_row(round_up(p.rows * int64_t{sizeof(float)}, kCacheLine)),
        row_bytes((p.padded_depth() * (uses_quads(context, p) ? 1 : 2) / kCacheLine | 1) * kCacheLine) {}

  int64_t first_row, row_bytes;
};

template <class F>
class RotatedGemm final : public Layer {
  using Weight = typename F::Weight;

 public:
  RotatedGemm(const Context& context, const RotatedLinear& linear, PackedWeights& kept)
      : context_(context), p_(linear), layout_(context, linear), panels_(context.products<F>(), linear.columns) {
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

  void multiply(Range rows, int64_t panel, bool fetches_next, const Buffers& buffers) const {
    constexpr int64_t kOneRun = 0;
    const auto* const rounded = static_cast<const std::byte*>(buffers.inputs[0]);
    const Range columns = panels_.columns(panel);
    const int64_t width = panels_.width(panel);
    const Scratch<int32_t> sums(rows.size() * width);
    const Scratch<int64_t> offsets(rows.size());
    for (int64_t row = 0; row < rows.size(); ++row)
      offsets[row] = (rows.begin + row) * layout_.row_bytes / int64_t{sizeof(typename F::KernelInput)};
    const Weight* const weights = packing_.template weights<Weight>() + columns.begin * p_.padded_depth();
    multiply_panel<F>(context_, {.input = reinterpret_cast<const typename F::KernelInput*>(rounded + layout_.first_row),
                                 .input_rows = offsets.data(),
                                 .rows = rows.size(),
                                 .runs = &kOneRun,
                                 .run_count = 1,
                                 .run_length = p_.padded_depth(),
                                 .weights = weights,
                                 .weight_stride = width * F::kUnit,
                                 .columns = columns.size(),
                                 .upcoming = fetches_next ? weights + width * p_.padded_depth() : nullptr,
                                 .sums = sums.data(),
                                 .sums_stride = width});
    finish(context_, p_, buffers,
           {sums.data(), width, rows.size(), columns.size(), reinterpret_cast<const float*>(rounded) + rows.begin,
            reinterpret_cast<const int32_t*>(packing_.template weights<Weight>() + weight_count()) + columns.begin},
           rows.begin, columns.begin);
  }

  int64_t weight_count() const { return panels_.padded_columns() * p_.padded_depth(); }

  // The panels, and then what cancels the activations' zero point in each column.
  Packing packed() const {
    const int64_t depth = p_.padded_depth();
    const int64_t bytes =
        weight_count() * int64_t{sizeof(Weight)} + panels_.padded_columns() * int64_t{sizeof(int32_t)};
    const Buffer memory = make_buffer(bytes);
    auto* const weights = static_cast<Weight*>(memory.get());
    auto* const offsets = reinterpret_cast<int32_t*>(weights + weight_count());
    context_.threads.worth(static_cast<double>(weight_count()) / 8).split(panels_.count(), [&](Range own) {
      const Scratch<Weight> rows(panels_.widest() * depth);
      for (int64_t panel = own.begin; panel < own.end; ++panel) {
        const Range columns = panels_.columns(panel);
        const int64_t width = panels_.width(panel);
        std::fill(std::copy_n(p_.weight + columns.begin * depth, columns.size() * depth, rows.data()),
                  &rows[width * depth], 0);
        for (int64_t c = 0; c < width; ++c)
          offsets[columns.begin + c] =
              -zero_point(context_, p_) * std::accumulate(&rows[c * depth], &rows[(c + 1) * depth], 0);
        transpose<int32_t>(
            context_, {rows.data(), depth / F::kUnit, weights + columns.begin * depth, width, width, depth / F::kUnit});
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
          RotateJob job = rotation(context, p, buffers, row, floats.data());
          job.halves = &rounded[row * depth];
          floats[depth + row] = context.rows().rotate_and_round(job);
        }
        context.target->integer->int8_matvec(
            {rounded.data(), p.rows, p.weight + columns.begin * depth, depth, columns.size(), sums.data(), stride});
        finish(context, p, buffers, {sums.data(), stride, p.rows, columns.size(), &floats[depth]}, 0, columns.begin);
      });
}

int64_t rounded_bytes(const Context& context, const RotatedLinear& linear) {
  const RoundedLayout layout(context, linear);
  return layout.first_row + checked_product(linear.rows, layout.row_bytes);
}

Prepared prepare_row_rounding(const Context& context, const RotatedLinear& p) {
  constexpr double kCost = 10;  // vector operations for each vector
  const double work = static_cast<double>(p.rows * p.padded_depth()) * kCost / context.products<Float32>().lanes;
  return split_layer(context, "rotate and round", p.rows, work, [context, p](Range rows, const Buffers& buffers) {
    const RoundedLayout layout(context, p);
    const Scratch<float> floats(p.padded_depth());
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      RotateJob job = rotation(context, p, buffers, row, floats.data());
      uint8_t* const to = static_cast<uint8_t*>(buffers.output) + layout.first_row + row * layout.row_bytes;
      job.halves = reinterpret_cast<int16_t*>(to);
      job.bytes = uses_quads(context, p) ? to : nullptr;
      job.zero_point = zero_point(context, p);
      static_cast<float*>(buffers.output)[row] = context.rows().rotate_and_round(job);
    }
  });
}

Prepared prepare_rotated_gemm(const Context& context, const RotatedLinear& linear, PackedWeights& kept) {
  if (uses_quads(context, linear)) return std::make_unique<RotatedGemm<ByteQuads>>(context, linear, kept);
  return std::make_unique<RotatedGemm<Int16Pairs>>(context, linear, kept);
}

}  // namespace torch_ext
