#include "ops/matmul/matmul.h"

#include <algorithm>

#include "base/memory.h"
#include "ops/copy.h"
#include "ops/panels.h"

namespace torch_ext {
namespace {

constexpr int64_t kStagedBytes = 16 << 10;   // small transposed matrices that are staged together, inside L1
constexpr int64_t kRowsPerVector = 48;       // of a, for each vector of a panel; they stay in L2 while panels pass
constexpr int64_t kBlockBytes = 1 << 20;     // of packed b, for each thread
constexpr int64_t kInPlaceBytes = 32 << 10;  // a b that fits L1 needs no packing
constexpr int64_t kFewRows = 8;              // one register tile: a panel is read once, so packing it gains nothing
constexpr int64_t kMostDotRows = 4;

template <class T>
Product<T> items_of(Product<T> product, Range items) {
  product.a.data += items.begin * product.a.batch_stride;
  product.b.data += items.begin * product.b.batch_stride;
  product.c.data += items.begin * product.c.batch_stride;
  product.batch = items.size();
  return product;
}

template <class T>
Product<T> columns_of(Product<T> product, Range columns) {
  product.b.data += columns.begin * product.b.column_stride;
  product.c.data += columns.begin;
  product.columns = columns.size();
  return product;
}

// Products whose rows fit one vector. The kernel reads a with any strides, and b by rows.
template <class T>
void narrow_products(const Context& context, const Product<T>& product) {
  const auto kernel = context.floats<T>().narrow_products;
  const Matrices<const T>& b = product.b;
  if (b.column_stride == 1) return kernel(product);
  // Transposed matrices that follow each other are one tall matrix, which transposes in whole vectors.
  const bool stacked = b.batch_stride == product.columns * b.column_stride;
  const int64_t together = stacked ? larger(1, kStagedBytes / sizeof(T) / (product.depth * product.columns)) : 1;
  const int64_t width = together * product.columns;
  const Scratch<T> staged(product.depth * width);
  for (int64_t item = 0; item < product.batch; item += together) {
    Product<T> part = items_of(product, {item, smaller(product.batch, item + together)});
    copy_matrix<T>(context, {part.b.data, b.row_stride, b.column_stride}, {staged.data(), width, 1}, product.depth,
                   part.batch * product.columns);
    part.b = {staged.data(), product.columns, width, 1};
    kernel(part);
  }
}

// A few rows times a transposed b, each of whose columns would be packed only to be used once.
template <class T>
void dot_products(const Context& context, const Product<T>& p, Range columns) {
  constexpr int64_t kColumns = 32;  // that stay in cache for the next row
  const FloatKernels<T>& kernels = context.floats<T>();
  std::array<T, kColumns> dots;
  std::array<T, kColumns> alphas;
  alphas.fill(p.alpha);
  for (int64_t item = 0; item < p.batch; ++item) {
    for (int64_t first = columns.begin; first < columns.end; first += kColumns) {
      const int64_t count = smaller(kColumns, columns.end - first);
      for (int64_t row = 0; row < p.rows; ++row) {
        kernels.row_dots({p.a.data + item * p.a.batch_stride + row * p.a.row_stride,
                          p.b.data + item * p.b.batch_stride + first * p.b.column_stride, p.b.column_stride, count,
                          p.depth, dots.data()});
        T* c = p.c.data + item * p.c.batch_stride + row * p.c.row_stride + first;
        kernels.product.finish({dots.data(), 0, 1, count},
                               {c, alphas.data(), nullptr, p.beta != 0 ? c : nullptr, p.beta, {}});
      }
    }
  }
}

// Products on the convolution's register tile: b's panels are its weights.
template <class T>
class WideProducts {
  using F = FloatFormat<T>;

 public:
  WideProducts(const Context& context, const Product<T>& product)
      : context_(context),
        kernels_(context.products<F>()),
        product_(product),
        panels_(kernels_, product.columns),
        block_rows_(ceil_div(product.rows, ceil_div(product.rows, kRowsPerVector * kernels_.panel_vectors))),
        block_panels_(bounded(kBlockBytes / sizeof(T) / (product.depth * panels_.widest()), 1, panels_.count())),
        in_place_(
            product.b.column_stride == 1 &&
            (product.rows <= kFewRows || product.depth * product.b.row_stride * int64_t{sizeof(T)} <= kInPlaceBytes)),
        offsets_(2 * block_rows_),
        sums_(block_rows_ * panels_.widest()),
        alphas_(product.alpha != 1 ? product.columns : 0),
        packed_b_(block_panels_ * panels_.widest() * product.depth),
        staged_a_(product.a.column_stride != 1 ? block_rows_ * product.depth : 0) {
    if (product.alpha != 1) std::fill_n(alphas_.data(), product.columns, product.alpha);
    for (int64_t row = 0; row < block_rows_; ++row) {
      offsets_[row] = row * (product.a.column_stride != 1 ? product.depth : product.a.row_stride);
      offsets_[block_rows_ + row] = row * product.c.row_stride;
    }
  }

  void run(Range panels) const {
    const Product<T>& p = product_;
    for (int64_t item = 0; item < p.batch; ++item) {
      for (int64_t first = panels.begin; first < panels.end; first += block_panels_) {
        for (int64_t top = 0; top < p.rows; top += block_rows_) {
          multiply(item, {top, smaller(p.rows, top + block_rows_)},
                   {first, smaller(panels.end, first + block_panels_)});
        }
      }
    }
  }

 private:
  // Panels are packed as the first block of rows meets them.
  void multiply(int64_t item, Range rows, Range panels) const {
    const Product<T>& p = product_;
    const T* a = p.a.data + item * p.a.batch_stride + rows.begin * p.a.row_stride;
    if (p.a.column_stride != 1) {
      copy_matrix<T>(context_, {a, p.a.row_stride, p.a.column_stride}, {staged_a_.data(), p.depth, 1}, rows.size(),
                     p.depth);
      a = staged_a_.data();
    }
    T* c = p.c.data + item * p.c.batch_stride + rows.begin * p.c.row_stride;
    const FloatEpilogue<T> epilogue{
        c, p.alpha != 1 ? alphas_.data() : nullptr, nullptr, p.beta != 0 ? c : nullptr, p.beta != 0 ? p.beta : 1, {}};
    constexpr int64_t kOneRun = 0;
    GemmJob<F> job{.input = a,
                   .input_rows = offsets_.data(),
                   .rows = rows.size(),
                   .runs = &kOneRun,
                   .run_count = 1,
                   .run_length = p.depth,
                   .sums = sums_.data(),
                   .sums_stride = panels_.widest(),
                   .add_sums = p.row_bias != nullptr,
                   .epilogue = &epilogue,
                   .output_rows = &offsets_[block_rows_]};
    const bool reused = p.rows > block_rows_;
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Range columns = panels_.columns(panel);
      const int64_t width = round_up(columns.size(), kernels_.lanes);
      job.weights = p.b.data + item * p.b.batch_stride + columns.begin * p.b.column_stride;
      job.weight_stride = p.b.row_stride;
      if (!in_place_ || width != columns.size()) {
        const int64_t panel_size = panels_.widest() * p.depth;
        T* packed = &packed_b_[reused ? (panel - panels.begin) * panel_size : 0];
        if (rows.begin == 0) {
          if (width != columns.size()) std::fill_n(packed, width * p.depth, T{0});
          copy_matrix<T>(context_, {job.weights, p.b.row_stride, p.b.column_stride}, {packed, width, 1}, p.depth,
                         columns.size());
        }
        job.weights = packed;
        job.weight_stride = width;
        job.upcoming = rows.begin == 0 ? nullptr : panel + 1 < panels.end ? packed + panel_size : packed_b_.data();
      }
      job.columns = columns.size();
      job.channel = columns.begin;
      // Only a product in several chunks overwrites its sums.
      if (job.add_sums && (panel == panels.begin || p.depth > chunk_depth(context_))) start_at_bias(rows);
      multiply_in_chunks(context_, job, kernels_.gemm);
    }
  }

  void start_at_bias(Range rows) const {
    for (int64_t row = 0; row < rows.size(); ++row)
      std::fill_n(&sums_[row * panels_.widest()], panels_.widest(), product_.row_bias[rows.begin + row]);
  }

  const Context& context_;
  const ProductKernels<F>& kernels_;
  const Product<T> product_;
  const Panels panels_;
  const int64_t block_rows_;
  const int64_t block_panels_;
  const bool in_place_;
  const Scratch<int64_t> offsets_;
  const Scratch<T> sums_;
  const Scratch<T> alphas_;
  const Scratch<T> packed_b_;
  const Scratch<T> staged_a_;
};

}  // namespace

template <class T>
void matmul(const Context& context, const Product<T>& product) {
  const auto& kernels = context.floats<T>().product;
  const Panels panels(kernels, product.columns);
  const bool narrow = product.columns <= kernels.lanes && product.depth <= kChunkDepth && product.row_bias == nullptr;
  const Threads threads =
      context.threads.worth(static_cast<double>(product.batch * (product.rows + kFewRows)) *
                            static_cast<double>(product.depth * panels.padded_columns()) / kernels.lanes);
  const bool by_dots = product.rows <= kMostDotRows && product.depth >= 2 * kernels.lanes &&
                       product.a.column_stride == 1 && product.b.row_stride == 1 && !context.strict &&
                       product.row_bias == nullptr;
  const bool by_rows =
      product.rows == 1 && product.b.column_stride == 1 && !context.strict && product.row_bias == nullptr;
  const auto run = [&](const Product<T>& part, Range part_panels) {
    const Range columns{panels.columns(part_panels.begin).begin, panels.columns(part_panels.end - 1).end};
    if (by_dots) return dot_products(context, part, columns);
    if (narrow) return narrow_products(context, part);
    if (by_rows) return context.floats<T>().row_products(columns_of(part, columns));
    WideProducts<T>(context, part).run(part_panels);
  };
  // Threads take whole products while each can have one, and then share the columns or rows of the rest.
  const Range all_panels{0, panels.count()};
  constexpr int64_t kPlenty = 16;
  const int64_t whole =
      product.batch >= kPlenty * threads.count ? product.batch : product.batch / threads.count * threads.count;
  threads.split(whole, [&](Range items) { run(items_of(product, items), all_panels); });
  if (whole == product.batch) return;
  const Product<T> rest = items_of(product, {whole, product.batch});
  if (product.columns >= product.rows &&
      (panels.count() % threads.count == 0 || product.rows <= kFewRows || panels.count() >= kPlenty * threads.count)) {
    return threads.split(panels.count(), [&](Range range) { run(rest, range); });
  }
  threads.split(product.rows, [&](Range rows) {
    Product<T> part = rest;
    part.a.data += rows.begin * part.a.row_stride;
    part.c.data += rows.begin * part.c.row_stride;
    if (part.row_bias != nullptr) part.row_bias += rows.begin;
    part.rows = rows.size();
    run(part, all_panels);
  });
}

template void matmul<float>(const Context&, const Product<float>&);
template void matmul<double>(const Context&, const Product<double>&);

}  // namespace torch_ext
