#include "ops/indexing/gather.h"

#include <cstring>
#include <string>

#include "ops/tiles.h"

namespace torch_ext {
namespace {

constexpr int64_t kTileBytes = 16 << 10;

// Null for an index that gives zeros.
const std::byte* find_row(const Gather& p, const Buffers& buffers, const Tiles::Offsets& at) {
  int64_t offset = at[1];
  for (size_t i = 0; i < p.indices.size(); ++i) {
    const Gather::Index& own = p.indices[i];
    const int64_t given = own.dtype == Dtype::int64 ? static_cast<const int64_t*>(buffers.inputs[i + 1])[at[i + 2]]
                                                    : static_cast<const int32_t*>(buffers.inputs[i + 1])[at[i + 2]];
    const int64_t index = given < 0 && p.out_of_range == OutOfRange::wraps_once ? given + own.limit : given;
    if (index < 0 || index >= own.limit) {
      if (p.out_of_range == OutOfRange::gives_zeros) return nullptr;
      throw std::out_of_range("index out of range: " + std::to_string(given) +
                              " is out of bounds for a dimension of size " + std::to_string(own.limit));
    }
    offset += index * own.data_stride;
  }
  return static_cast<const std::byte*>(buffers.inputs[0]) + offset * p.element_bytes;
}

}  // namespace

Prepared prepare_gather(const Context& context, Gather gather) {
  std::vector<Dims> strides{gather.output_strides, gather.data_strides};
  for (const Gather::Index& index : gather.indices) strides.push_back(index.strides);
  Tiles tiles(gather.sizes, strides, ceil_div(kTileBytes, gather.row_bytes));
  const int64_t count = tiles.count();
  const double work = static_cast<double>(product_of(gather.sizes)) * (8 + static_cast<double>(gather.row_bytes) / 16);
  auto run = [p = std::move(gather), tiles = std::move(tiles)](Range items, const Buffers& buffers) {
    const int64_t operands = std::ssize(p.indices) + 2;
    for (int64_t item = items.begin; item < items.end; ++item) {
      Tiles::Offsets corner;
      const Tile tile = tiles.find(item, corner);
      for (int64_t row = 0; row < tile.rows; ++row) {
        Tiles::Offsets at{};
        for (int64_t i = 0; i < operands; ++i) at[i] = corner[i] + row * tiles.row_stride(i);
        for (int64_t column = 0; column < tile.columns; ++column) {
          std::byte* const to = static_cast<std::byte*>(buffers.output) + at[0] * p.element_bytes;
          const std::byte* const from = find_row(p, buffers, at);
          from != nullptr ? std::memcpy(to, from, p.row_bytes) : std::memset(to, 0, p.row_bytes);
          for (int64_t i = 0; i < operands; ++i) at[i] += tiles.column_stride(i);
        }
      }
    }
  };
  return split_layer(context, "gather", count, work, std::move(run));
}

}  // namespace torch_ext
