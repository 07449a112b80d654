#include "ops/elementwise/strided_copy.h"

#include "base/dtype.h"
#include "ops/copy.h"
#include "ops/tiles.h"

namespace torch_ext {

Prepared prepare_strided_copy(const Context& context, const Dims& sizes, const Dims& from, const Dims& to,
                              int64_t element_bytes) {
  constexpr int64_t kTileBytes = 16 << 10;  // both sides of a transposition stay in L1
  constexpr double kOperationsPerByte = 0.125;
  Tiles tiles(sizes, std::array{to, from}, kTileBytes / element_bytes);
  const int64_t count = tiles.count();
  const double work = static_cast<double>(product_of(sizes) * element_bytes) * kOperationsPerByte;
  return with_element_of(element_bytes, [&]<class T>(T) {
    return split_layer(
        context, "copy", count, work, [context, tiles = std::move(tiles)](Range items, const Buffers& buffers) {
          for (int64_t item = items.begin; item < items.end; ++item) {
            Tiles::Offsets offsets;
            const Tile tile = tiles.find(item, offsets);
            copy_matrix<T>(
                context,
                {static_cast<const T*>(buffers.inputs[0]) + offsets[1], tiles.row_stride(1), tiles.column_stride(1)},
                {static_cast<T*>(buffers.output) + offsets[0], tiles.row_stride(0), tiles.column_stride(0)}, tile.rows,
                tile.columns);
          }
        });
  });
}

}  // namespace torch_ext
