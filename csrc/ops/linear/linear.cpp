#include "ops/linear/linear.h"

#include <optional>

#include "base/cpu.h"
#include "base/memory.h"

namespace torch_ext {
namespace {

constexpr double kLoadCost = 8;                   // of fetching a vector of weights from memory, in vector multiplies
constexpr int64_t kMostSums = 4096;               // that are updated for each input, inside L1
constexpr int64_t kMostTransposedRows = 128;      // for more, transposing the weights instead costs a few percent
constexpr int64_t kLongestUnchunkedSum = 16'384;  // bounds its rounding error

int64_t threads_for(const Context& context, const Linear& p) {
  const double vectors = static_cast<double>(p.depth * p.columns) / context.products<Float32>().lanes;
  return context.threads.worth(vectors * (static_cast<double>(p.rows) + kLoadCost)).count;
}

void widen_panel(const Context& context, const Linear& p, Range columns, int64_t width, float* to) {
  if (columns.size() != width) std::fill_n(to, width * p.depth, 0.0F);
  widen_matrix(context, p.weight.from(0, columns.begin), to, width, p.depth, columns.size());
}

// Each thread packs a panel of weights at a time, straight into its own cache. The rows are F's operands already.
template <class F>
class PanelGemm final : public Layer {
  using Weight = typename F::Weight;
  static constexpr bool kWidens = std::is_same_v<F, Float32>;

 public:
  PanelGemm(const Context& context, const Linear& linear, std::optional<PairedColumns> paired = std::nullopt)
      : context_(context), p_(linear), panels_(context.products<F>(), linear.columns), paired_(std::move(paired)) {
    threads = threads_for(context, linear);
    const int64_t row_bytes = p_.depth * int64_t{sizeof(Weight)};
    // Rows that all stay in L2 take the panels one at a time. Otherwise it is the panels that stay.
    const bool rows_stay = p_.rows * row_bytes <= share_of_l2(0.5);
    row_blocks_ = rows_stay ? 1
                            : ceil_div(p_.rows, larger(paired_ ? kFewestPairedRows : kFewestRows,
                                                       share_of_l2(0.2) / row_bytes / kTileRows * kTileRows));
    const int64_t task_panels = larger(1, share_of_l2(rows_stay ? 0.25 : 0.5) / (row_bytes * panels_.widest()));
    tasks = smaller(panels_.count(), round_up(ceil_div(panels_.count(), task_panels), threads));
    algorithm = paired_ ? "paired gemm" : kWidens ? "widening gemm" : "bfloat16 gemm";
  }

  void run(int64_t task, const Buffers& buffers) const override {
    const Range own = even_part(panels_.count(), tasks, task);
    const int64_t panel_size = panels_.widest() * p_.depth;
    const int64_t most_rows = round_up(ceil_div(p_.rows, row_blocks_), kTileRows);
    const Scratch<Weight> packed(panel_size * (row_blocks_ > 1 ? own.size() : 1));
    const Scratch<float> sums(most_rows * panels_.widest());
    const Scratch<int64_t> offsets(2 * most_rows);
    const FloatEpilogue<float> epilogue = epilogue_at(p_.epilogue, buffers);
    constexpr int64_t kOneRun = 0;
    for (int64_t first = 0; first < p_.rows; first += most_rows) {
      const Range rows{first, smaller(p_.rows, first + most_rows)};
      for (int64_t row = 0; row < rows.size(); ++row) {
        offsets[row] = (rows.begin + row) * p_.input_stride;
        offsets[most_rows + row] = (rows.begin + row) * p_.output_stride;
      }
      std::optional<PairedRows> paired;
      if (paired_) {
        paired.emplace(context_, *paired_, static_cast<const float*>(buffers.inputs[1]) + first * paired_->row_stride(),
                       rows.size());
      }
      for (int64_t panel = own.begin; panel < own.end; ++panel) {
        const Range columns = panels_.columns(panel);
        const int64_t width = panels_.width(panel);
        Weight* const weights = &packed[row_blocks_ > 1 ? (panel - own.begin) * panel_size : 0];
        if (first == 0) pack(columns, width, weights);
        multiply({.input = static_cast<const typename F::KernelInput*>(buffers.inputs[0]),
                  .input_rows = offsets.data(),
                  .rows = rows.size(),
                  .runs = &kOneRun,
                  .run_count = 1,
                  .run_length = p_.depth,
                  .weights = weights,
                  .weight_stride = width * F::kUnit,
                  .columns = columns.size(),
                  .upcoming = first == 0 && is_dense_ ? p_.weight.from(0, columns.end).data : nullptr,
                  .sums = sums.data(),
                  .sums_stride = width,
                  .epilogue = &epilogue,
                  .output_rows = &offsets[most_rows],
                  .channel = columns.begin},
                 paired);
      }
    }
  }

 private:
  static constexpr int64_t kTileRows = kWidens ? 6 : 32;
  static constexpr int64_t kFewestRows = 4 * kTileRows;  // of a block
  static constexpr int64_t kFewestPairedRows = 240;      // likewise; they share each fetch of the weights into L1

  void pack(Range columns, int64_t width, Weight* to) const {
    if constexpr (kWidens) {
      widen_panel(context_, p_, columns, width, to);
    } else {
      if (columns.size() != width) std::fill_n(to, width * p_.depth, Weight{0});
      pack_pairs(context_, p_.weight.from(0, columns.begin), to, width, p_.depth, columns.size());
    }
  }

  // What is upcoming is the next panel as the model holds it.
  void multiply(GemmJob<F> job, const std::optional<PairedRows>& paired) const {
    if constexpr (kWidens) {
      if (job.upcoming != nullptr) job.upcoming_bytes = bytes_of(p_.weight.dtype);
      if (paired) {
        paired->multiply(job);
        job = paired->plain().of(job);
      }
    }
    if (job.rows > 0) multiply_panel(context_, job);
  }

  const Context context_;
  const Linear p_;
  const Panels panels_;
  const std::optional<PairedColumns> paired_;
  const bool is_dense_ = p_.weight.row_stride == 1 && p_.weight.column_stride == p_.depth;  // a panel is one run
  int64_t row_blocks_ = 1;
};

Prepared prepare_matvec(const Context& context, const Linear& p) {
  const bool by_dots = p.weight.row_stride == 1;
  const int64_t column_bytes = p.depth * bytes_of(p.weight.dtype);
  const auto work = [context, p, by_dots](Range columns, const Buffers& buffers) {
    const int64_t stride = round_up(columns.size(), kMatvecUnit);
    const Scratch<float> sums(p.rows * stride);
    (by_dots ? context.rows().matvec_by_dots : context.rows().matvec_by_columns)(
        {static_cast<const float*>(buffers.inputs[0]), p.input_stride, p.rows, p.weight.from(0, columns.begin).data,
         float_type(p.weight.dtype), by_dots ? p.weight.column_stride : p.weight.row_stride, p.depth, columns.size(),
         sums.data(), stride});
    context.products<Float32>().finish(
        {sums.data(), stride, p.rows, columns.size(), nullptr, p.output_stride, columns.begin},
        epilogue_at(p.epilogue, buffers));
  };
  return by_dots ? matvec_layer(context, "matvec", p.columns, column_bytes, work)
                 : matvec_layer(context, "matvec", p.columns, column_bytes, work, kMostSums / p.rows * column_bytes);
}

// Makes the transposed result: the few rows of input are packed, and the tile takes rows of weights where they lie.
void multiply_transposed(const Context& context, const Linear& p, Range columns, const Buffers& buffers) {
  constexpr int64_t kBlock = 18;  // rows of weights: three tiles, which together fetch about that many ahead
  constexpr int64_t kOneRun = 0;
  const ProductKernels<Float32>& kernels = context.products<Float32>();
  const Panels panels(kernels, p.rows);
  const int64_t padded = panels.padded_columns();
  const Scratch<float> packed(padded * p.depth);
  pack_panels(context, panels, {buffers.inputs[0], Dtype::float32, 1, p.input_stride}, p.depth, packed.data());

  const bool is_narrow = p.weight.dtype != Dtype::float32;
  const Scratch<float> widened(is_narrow ? kBlock * p.depth : 0);
  const Scratch<float> sums(columns.size() * padded);
  std::array<int64_t, kBlock> offsets{};
  for (int64_t row = 0; row < kBlock; ++row) offsets[row] = row * (is_narrow ? p.depth : p.weight.column_stride);
  for (int64_t first = columns.begin; first < columns.end; first += kBlock) {
    const int64_t count = smaller(kBlock, columns.end - first);
    const FloatMatrix block = p.weight.from(0, first);
    if (is_narrow) widen_matrix(context, block.transposed(), widened.data(), p.depth, count, p.depth);
    for (int64_t panel = 0; panel < panels.count(); ++panel) {
      const Range rows = panels.columns(panel);
      kernels.gemm({.input = is_narrow ? widened.data() : static_cast<const float*>(block.data),
                    .input_rows = offsets.data(),
                    .rows = count,
                    .runs = &kOneRun,
                    .run_count = 1,
                    .run_length = p.depth,
                    .weights = &packed[rows.begin * p.depth],
                    .weight_stride = panels.width(panel),
                    .columns = rows.size(),
                    .upcoming = panel == 0 ? p.weight.from(0, first + count).data : nullptr,
                    .sums = &sums[(first - columns.begin) * padded + rows.begin],
                    .sums_stride = padded});
    }
  }
  const int64_t stride = round_up(columns.size(), kMatvecUnit);
  const Scratch<float> upright(p.rows * stride);
  copy_matrix<float>(context, {sums.data(), 1, padded}, {upright.data(), stride, 1}, p.rows, columns.size());
  kernels.finish({upright.data(), stride, p.rows, columns.size(), nullptr, p.output_stride, columns.begin},
                 epilogue_at(p.epilogue, buffers));
}

Prepared prepare_transposed(const Context& context, const Linear& p) {
  constexpr int64_t kTaskColumns = 384;  // enough to pay for packing the input again
  const auto work = [context, p](Range columns, const Buffers& buffers) {
    multiply_transposed(context, p, columns, buffers);
  };
  const int64_t column_bytes = p.depth * bytes_of(p.weight.dtype);
  return matvec_layer(context, "transposed gemm", p.columns, column_bytes, work, kTaskColumns * column_bytes);
}

}  // namespace

SplitSums prepare_split_sums(const Context& context, const Linear& p) {
  constexpr int64_t kPartBytes = 512 << 10;
  constexpr int64_t kLeastPartDepth = 32;  // for each row; or the sums would be a large share of the traffic
  const int64_t row_bytes = p.columns * bytes_of(p.weight.dtype);
  const int64_t parts = smaller(p.depth * row_bytes / kPartBytes, p.depth / (kLeastPartDepth * p.rows)) / 2 * 2;
  if (p.weight.column_stride != 1 || p.rows > kMostMatvecRows || p.rows * p.columns > 2 * kMostSums || parts == 0 ||
      context.strict)
    return {};
  const int64_t stride = round_up(p.columns, kMatvecUnit);
  const auto multiply = [context, p, parts, stride](Range own, const Buffers& buffers) {
    for (int64_t part = own.begin; part < own.end; ++part) {
      const Range depth = even_part(p.depth, parts, part);
      context.rows().matvec_by_columns({static_cast<const float*>(buffers.inputs[0]) + depth.begin, p.input_stride,
                                        p.rows, p.weight.from(depth.begin, 0).data, float_type(p.weight.dtype),
                                        p.weight.row_stride, depth.size(), p.columns,
                                        static_cast<float*>(buffers.output) + part * p.rows * stride, stride});
    }
  };
  const int64_t count = p.rows * stride;
  const auto add = [context, p, parts, stride, count](Range, const Buffers& buffers) {
    const Scratch<float> sums(count);
    std::fill_n(sums.data(), count, 0.0F);
    for (int64_t part = 0; part < parts; ++part) {
      const float* const own = static_cast<const float*>(buffers.inputs[0]) + part * count;
      context.rows().blend({{sums.data(), own}, {1, 1}, 2, count, sums.data()});
    }
    context.products<Float32>().finish({sums.data(), stride, p.rows, p.columns, nullptr, p.output_stride},
                                       epilogue_at(p.epilogue, buffers));
  };
  SplitSums split{split_layer(context, "matvec", parts, static_cast<double>(p.depth * row_bytes), multiply),
                  split_layer(context, "sum of parts", 1, 0, add), parts * count};
  split.parts->tasks = parts;
  return split;
}

Prepared prepare_unpacked_linear(const Context& context, const Linear& linear) {
  const bool has_adjacent_weights = linear.weight.row_stride == 1 || linear.weight.column_stride == 1;
  if (linear.rows <= kMostMatvecRows && has_adjacent_weights && !context.strict) return prepare_matvec(context, linear);
  const bool has_few_rows = linear.rows <= kMostTransposedRows && linear.depth <= kLongestUnchunkedSum;
  if (has_few_rows && linear.weight.row_stride == 1 && !context.strict) return prepare_transposed(context, linear);
  return std::make_unique<PanelGemm<Float32>>(context, linear);
}

bool suits_paired_linear(const Context& context, const Linear& p) {
  constexpr int64_t kFewestRows = 72;  // with fewer, packing each panel costs more than pairs save
  const double vectors = static_cast<double>(p.depth) / context.products<Float32>().lanes;
  const double saving = (1 - kPairedProductCost) * vectors * static_cast<double>(p.columns);
  return context.pairs_floats() && p.rows >= kFewestRows && saving > 2 * pairing_cost(vectors);
}

PairedLinear prepare_paired_linear(const Context& context, const Linear& p, PackedWeights& kept) {
  const ProductKernels<Float32>& kernels = context.products<Float32>();
  const double pairing = pairing_cost(static_cast<double>(p.depth) / kernels.lanes);
  const Panels panels(kernels, p.columns);
  const PairedColumns columns(context, panels, p.depth, kept, {}, [&](int64_t panel, float* to) {
    widen_panel(context, p, panels.columns(panel), panels.width(panel), to);
  });
  if (!columns.suit_pairs()) return {};
  const auto pair = [context, p, columns](Range rows, const Buffers& buffers) {
    constexpr int64_t kOneRun = 0;
    const Scratch<int64_t> offsets(rows.size());
    list_offsets({1, 1, 1, rows.size()}, {0, 0, 0, p.input_stride}, rows.begin * p.input_stride, offsets.data());
    columns.pair(context,
                 {static_cast<const float*>(buffers.inputs[0]), offsets.data(), rows.size(), &kOneRun, 1, p.depth},
                 static_cast<float*>(buffers.output) + rows.begin * columns.row_stride());
  };
  return {split_layer(context, "pair rows", p.rows, pairing * static_cast<double>(p.rows), pair),
          std::make_unique<PanelGemm<Float32>>(context, p, columns), checked_product(p.rows, columns.row_stride())};
}

bool suits_bfloat16_gemm(const Context& context, const Linear& p) {
  const FloatMatrix& weight = p.weight;
  const bool has_pairs = weight.row_stride == 1 ? weight.column_stride % 2 == 0 : weight.column_stride == 1;
  return context.multiplies_bfloat16() && weight.dtype == Dtype::bfloat16 && has_pairs && p.depth % 2 == 0 &&
         p.rows > kMostMatvecRows;
}

// An odd count of lines keeps the rows apart in the cache.
int64_t bfloat16_row_stride(const Linear& p) {
  constexpr int64_t kLine = kCacheLine / sizeof(uint16_t);
  return (ceil_div(p.depth, kLine) | 1) * kLine;
}

Prepared prepare_bfloat16_rounding(const Context& context, const Linear& p) {
  constexpr double kCost = 4;  // vector operations for each vector
  const double work = static_cast<double>(p.rows * p.depth) * kCost / context.products<Float32>().lanes;
  return split_layer(context, "round to bfloat16", p.rows, work, [context, p](Range rows, const Buffers& buffers) {
    const int64_t stride = bfloat16_row_stride(p);
    const float* const input = static_cast<const float*>(buffers.inputs[0]) + rows.begin * p.input_stride;
    round_to_bfloat16(context, {input, p.input_stride, 1}, static_cast<uint16_t*>(buffers.output) + rows.begin * stride,
                      stride, rows.size(), p.depth);
  });
}

Prepared prepare_bfloat16_gemm(const Context& context, Linear linear) {
  linear.input_stride = bfloat16_row_stride(linear);
  return std::make_unique<PanelGemm<Bfloat16Pairs>>(context, linear);
}

}  // namespace torch_ext
