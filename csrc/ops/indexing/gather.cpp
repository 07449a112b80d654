#include "ops/indexing/gather.h"

#include <cstring>
#include <string>

#include "base/memory.h"
#include "ops/tiles.h"

namespace torch_ext {
namespace {

constexpr int64_t kTileBytes = 16 << 10;
constexpr int64_t kNoRow = INT64_MIN;  // the offset for an index that gives zeros

// Moves each of `count` offsets along one dimension of the data.
template <class T>
void add_index(const Gather::Index& own, OutOfRange rule, const T* indices, int64_t stride, int64_t* offsets,
               int64_t count) {
  const int64_t limit = own.limit, step = own.data_stride, turn = rule == OutOfRange::wraps_once ? limit : 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t given = indices[i * stride];
    const int64_t index = given < 0 ? given + turn : given;
    if (index >= 0 && index < limit) [[likely]] {
      offsets[i] += index * step;
    } else if (rule == OutOfRange::gives_zeros) {
      offsets[i] = kNoRow;  // later steps leave it negative
    } else {
      throw std::out_of_range("index out of range: " + std::to_string(given) +
                              " is out of bounds for a dimension of size " + std::to_string(limit));
    }
  }
}

// `torch.gather` along a row of floats, in one pass. False unless just one index varies, and stays in range.
bool gather_floats(const Gather& p, const Tiles& tiles, const Buffers& buffers, const Tiles::Offsets& at, int64_t first,
                   int64_t count) {
  int64_t varying = 0, strides = 0;
  for (int64_t i = 0; i < std::ssize(p.indices); ++i) {
    if (tiles.column_stride(i + 2) != 0) varying = i;
    strides += tiles.column_stride(i + 2);
  }
  const bool is_dense = p.row_bytes == sizeof(float) && p.element_bytes == sizeof(float) && tiles.column_stride(0) == 1;
  if (!is_dense || strides != 1 || first < 0 || p.indices[varying].dtype != Dtype::int64) return false;
  const int64_t* const indices = static_cast<const int64_t*>(buffers.inputs[varying + 1]) + at[varying + 2];
  const float* const data = static_cast<const float*>(buffers.inputs[0]) + first;
  float* const output = static_cast<float*>(buffers.output) + at[0];
  const int64_t limit = p.indices[varying].limit, step = p.indices[varying].data_stride,
                stride = tiles.column_stride(1);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = indices[i];
    if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(limit)) [[unlikely]]
      return false;
    std::memcpy(output + i, data + i * stride + index * step, sizeof(float));
  }
  return true;
}

// One row of a tile: first all its offsets, an index at a time, and then all its copies.
void gather_columns(const Gather& p, const Tiles& tiles, const Buffers& buffers, const Tiles::Offsets& at,
                    int64_t* offsets, int64_t count) {
  const auto add_indices = [&](bool are_shared, int64_t* to) {
    for (int64_t i = 0; i < std::ssize(p.indices); ++i) {
      const int64_t stride = tiles.column_stride(i + 2);
      if ((stride == 0) != are_shared) continue;
      const auto add = [&](const auto* indices) {
        add_index(p.indices[i], p.out_of_range, indices + at[i + 2], stride, to, are_shared ? 1 : count);
      };
      p.indices[i].dtype == Dtype::int64 ? add(static_cast<const int64_t*>(buffers.inputs[i + 1]))
                                         : add(static_cast<const int32_t*>(buffers.inputs[i + 1]));
    }
  };
  int64_t first = at[1];
  add_indices(true, &first);
  if (gather_floats(p, tiles, buffers, at, first, count)) return;
  for (int64_t i = 0, stride = tiles.column_stride(1); i < count; ++i) offsets[i] = first + i * stride;
  add_indices(false, offsets);

  const auto copy = [&, element = p.element_bytes, stride = tiles.column_stride(0) * p.element_bytes](auto bytes) {
    const auto* const data = static_cast<const std::byte*>(buffers.inputs[0]);
    std::byte* to = static_cast<std::byte*>(buffers.output) + at[0] * element;
    for (int64_t i = 0; i < count; ++i, to += stride)
      offsets[i] >= 0 ? std::memcpy(to, data + offsets[i] * element, bytes) : std::memset(to, 0, bytes);
  };
  p.row_bytes == sizeof(float) ? copy(std::integral_constant<size_t, sizeof(float)>{}) : copy(p.row_bytes);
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
    const Scratch<int64_t> offsets(tiles.largest().columns);
    for (int64_t item = items.begin; item < items.end; ++item) {
      Tiles::Offsets corner;
      const Tile tile = tiles.find(item, corner);
      for (int64_t row = 0; row < tile.rows; ++row) {
        Tiles::Offsets at{};
        for (int64_t i = 0; i < operands; ++i) at[i] = corner[i] + row * tiles.row_stride(i);
        gather_columns(p, tiles, buffers, at, offsets.data(), tile.columns);
      }
    }
  };
  return split_layer(context, "gather", count, work, std::move(run));
}

}  // namespace torch_ext
