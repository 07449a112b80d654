#include "ops/tiles.h"

namespace torch_ext {
namespace {

constexpr int64_t kTransposedRows = 32;  // of a tile, so that a transposed operand is read in whole cache lines
constexpr int64_t kColumnUnit = 16;      // whole vectors on any target

}  // namespace

Tiles::Tiles(const Dims& sizes, std::span<const Dims> strides, int64_t elements, int64_t fewest_columns)
    : operands_(std::ssize(strides)) {
  Dims order;
  for (int64_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1) order.push_back(dim);
  }
  std::ranges::sort(order, {}, [&](int64_t dim) { return strides[0][dim]; });
  axes_.reserve(larger(2, order.size()));
  for (const int64_t dim : order) {
    Axis axis{sizes[dim]};
    bool continues = !axes_.empty();
    for (int64_t i = 0; i < operands_; ++i) {
      axis.strides[i] = strides[i][dim];
      continues = continues && axis.strides[i] == axes_.back().strides[i] * axes_.back().size;
    }
    if (continues) {
      axes_.back().size *= axis.size;
    } else {
      axes_.push_back(axis);
    }
  }
  while (axes_.size() < 2) axes_.emplace_back();
  if (axes_[0].size < fewest_columns && axes_[1].size >= kColumnUnit) std::swap(axes_[0], axes_[1]);

  int64_t fewest_rows = 1;
  for (int64_t i = 1; i < operands_ && fewest_rows == 1; ++i) {
    const auto adjacent = std::ranges::find(axes_, 1, [&](const Axis& axis) { return axis.strides[i]; });
    if (column_stride(i) <= 1 || adjacent == axes_.end()) continue;
    std::rotate(axes_.begin() + 1, adjacent, adjacent + 1);
    fewest_rows = smaller(kTransposedRows, axes_[1].size);
  }
  largest_.columns = smaller(axes_[0].size, round_up(larger(1, elements / fewest_rows), kColumnUnit));
  largest_.rows = bounded(elements / largest_.columns, fewest_rows, axes_[1].size);
  count_ = ceil_div(axes_[0].size, largest_.columns) * ceil_div(axes_[1].size, largest_.rows);
  for (size_t i = 2; i < axes_.size(); ++i) count_ *= axes_[i].size;
}

Tile Tiles::find(int64_t index, Offsets& offsets) const {
  offsets.fill(0);
  Tile tile;
  for (size_t i = 0; i < axes_.size(); ++i) {
    const int64_t step = i == 0 ? largest_.columns : i == 1 ? largest_.rows : 1;
    int64_t first = 0;
    if (axes_[i].size > step) {
      const int64_t steps = ceil_div(axes_[i].size, step);
      first = index % steps * step;
      index /= steps;
    }
    if (i < 2) (i == 0 ? tile.columns : tile.rows) = smaller(step, axes_[i].size - first);
    for (int64_t operand = 0; operand < operands_; ++operand) offsets[operand] += first * axes_[i].strides[operand];
  }
  return tile;
}

}  // namespace torch_ext
