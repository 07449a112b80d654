// What the engine must know of a layer to run it a few rows at a time.
#pragma once

#include <vector>

#include "base/shape.h"

namespace torch_ext {

// A row is one index of the outermost spatial axis, or one pixel where each output reads only its own. Rows are counted
// through the batch. The residual has the output's rows.
struct RowGeometry {
  int64_t images = 1;
  Window window;     // over one image
  int64_t tile = 1;  // output rows that are made together, counted from the top of an image
  // From one row to the next. They are 0 where one image does not follow the other at the same spacing.
  std::vector<int64_t> input_bytes;
  int64_t residual_bytes = 0, output_bytes = 0;
  int64_t weight_bytes = 0;  // which every few rows read again

  bool exists() const { return !input_bytes.empty(); }  // false for a layer that cannot run by rows

  int64_t input_rows() const { return images * window.input; }
  int64_t output_rows() const { return images * window.output; }

  int64_t tiles() const { return images * tiles_in_image(); }
  int64_t tile_of(int64_t row) const { return row / window.output * tiles_in_image() + row % window.output / tile; }
  int64_t first_row_of(int64_t index) const {
    return index / tiles_in_image() * window.output + index % tiles_in_image() * tile;
  }
  Range whole_tiles(Range rows) const {
    return {first_row_of(tile_of(rows.begin)), first_row_of(tile_of(rows.end - 1) + 1)};
  }

  // Never empty, even for rows that lie on the padding alone, so that later rows never begin earlier.
  Range rows_read_by(Range rows) const {
    const auto read = [&](int64_t row, int64_t in_image, int64_t tap) {
      const int64_t at = in_image * window.stride + tap * window.dilation - window.padding;
      return row / window.output * window.input + bounded(at, 0, window.input - 1);
    };
    const int64_t last = rows.end - 1;
    return {read(rows.begin, rows.begin % window.output, 0),
            read(last, round_up(last % window.output + 1, tile) - 1, window.taps - 1) + 1};
  }

 private:
  int64_t tiles_in_image() const { return ceil_div(window.output, tile); }
};

// Of a layer whose rows each read only their own.
inline RowGeometry pointwise_rows(int64_t rows, std::vector<int64_t> input_bytes, int64_t residual_bytes,
                                  int64_t output_bytes) {
  return {1, {rows, rows}, 1, std::move(input_bytes), residual_bytes, output_bytes};
}

}  // namespace torch_ext
