#include "ops/matmul/batched.h"

#include "ops/matmul/matmul.h"
#include "ops/tiles.h"

namespace torch_ext {
namespace {

// A part of a product is too large for the algorithms of narrow ones, so the threads change no bit.
constexpr int64_t kFewestRows = 24;
constexpr int64_t kFewestColumns = 64;
constexpr double kTaskWork = 50'000;  // vector multiplies; smaller products share a task

}  // namespace

Prepared prepare_batched_products(const Context& context, const BatchedProducts& products) {
  const Product<float>& one = products.product;
  const int64_t vectors = ceil_div(one.columns, context.products<Float32>().lanes);
  const double work = static_cast<double>(one.rows * vectors) * static_cast<double>(one.depth);
  const int64_t items = product_of(products.batch);
  const int64_t threads = context.threads.worth(work * static_cast<double>(items)).count;
  const bool cuts_rows = one.rows >= one.columns;
  const int64_t unit = cuts_rows ? kFewestRows : kFewestColumns;
  const int64_t length = cuts_rows ? one.rows : one.columns;
  const int64_t parts = items % threads == 0 || items > 8 * threads ? 1 : bounded(length / unit, 1, threads);
  Tiles tiles(products.batch, std::array{products.c_strides, products.a_strides, products.b_strides},
              static_cast<int64_t>(kTaskWork / work) + 1);
  // A tile has 16 products or more, which may be too many for one thread.
  const int64_t each = work < kTaskWork ? 1 : tiles.largest().rows * tiles.largest().columns;
  const int64_t count = tiles.count() * each * parts;
  Context alone = context;
  alone.threads = context.threads.at_most(1);
  auto run = [=, tiles = std::move(tiles)](Range tasks, const Buffers& buffers) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      Tiles::Offsets at;
      const Tile tile = tiles.find(task / parts / each, at);
      const int64_t own = task / parts % each;
      if (own >= tile.rows * tile.columns) continue;
      const Range rows = each == 1 ? Range{0, tile.rows} : Range{own / tile.columns, own / tile.columns + 1};
      const int64_t column = each == 1 ? 0 : own % tile.columns;
      const Range units = even_part(length / unit, parts, task % parts);
      const Range cut{units.begin * unit, task % parts + 1 == parts ? length : units.end * unit};
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const auto start = [&](int64_t i) {
          return at[i] + row * tiles.row_stride(i) + column * tiles.column_stride(i);
        };
        Product<float> part = one;
        part.c.data = static_cast<float*>(buffers.output) + start(0) + cut.begin * (cuts_rows ? one.c.row_stride : 1);
        part.a.data =
            static_cast<const float*>(buffers.inputs[0]) + start(1) + (cuts_rows ? cut.begin * one.a.row_stride : 0);
        part.b.data =
            static_cast<const float*>(buffers.inputs[1]) + start(2) + (cuts_rows ? 0 : cut.begin * one.b.column_stride);
        part.c.batch_stride = tiles.column_stride(0);
        part.a.batch_stride = tiles.column_stride(1);
        part.b.batch_stride = tiles.column_stride(2);
        part.batch = each == 1 ? tile.columns : 1;
        (cuts_rows ? part.rows : part.columns) = cut.size();
        matmul(alone, part);
      }
    }
  };
  return split_layer(context, "matmul", count, work * static_cast<double>(items), std::move(run));
}

}  // namespace torch_ext
