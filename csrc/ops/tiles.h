// Cuts N-dimensional operands of any strides into two-dimensional tiles.
#pragma once

#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/dims.h"

namespace torch_ext {

struct Tile {
  int64_t rows = 0, columns = 0;
};

class Tiles {
 public:
  static constexpr int64_t kMostOperands = 9;
  using Offsets = std::array<int64_t, kMostOperands>;

  // The first operand is the one that is written. A tile has about `elements`, and a stride of 0 broadcasts.
  // If its adjacent elements are fewer than `fewest_columns`, they become the rows of a longer axis.
  Tiles(const Dims& sizes, std::span<const Dims> strides, int64_t elements, int64_t fewest_columns = 1);

  int64_t count() const { return count_; }
  Tile largest() const { return largest_; }
  int64_t column_stride(int64_t operand) const { return axes_[0].strides[operand]; }
  int64_t row_stride(int64_t operand) const { return axes_[1].strides[operand]; }

  // Also finds where each operand's part begins.
  Tile find(int64_t index, Offsets& offsets) const;

 private:
  struct Axis {
    int64_t size = 1;
    Offsets strides{};
  };

  std::vector<Axis> axes_;  // the columns, the rows, and then the rest
  int64_t operands_ = 0;
  Tile largest_;
  int64_t count_ = 1;
};

}  // namespace torch_ext
