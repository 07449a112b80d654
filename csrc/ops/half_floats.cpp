#include "ops/half_floats.h"

#include "base/memory.h"

namespace torch_ext {

void widen_matrix(const Context& context, const FloatMatrix& from, float* to, int64_t to_stride, int64_t rows,
                  int64_t columns) {
  constexpr int64_t kBlockElements = 2048;  // that are widened, and then transposed from L1
  if (rows == 0 || columns == 0) return;
  const auto widen = context.rows().widen;
  const FloatType type = float_type(from.dtype);
  if (from.column_stride == 1) return widen({from.data, type, from.row_stride, to, to_stride, rows, columns});
  if (from.dtype == Dtype::float32) {
    return copy_matrix<float>(context, {static_cast<const float*>(from.data), from.row_stride, from.column_stride},
                              {to, to_stride, 1}, rows, columns);
  }
  if (from.row_stride != 1) {
    const Scratch<uint16_t> gathered(rows * columns);
    copy_matrix<uint16_t>(context, {static_cast<const uint16_t*>(from.data), from.row_stride, from.column_stride},
                          {gathered.data(), columns, 1}, rows, columns);
    return widen({gathered.data(), type, columns, to, to_stride, rows, columns});
  }
  const int64_t step = round_up(ceil_div(kBlockElements, columns), 16);
  const Scratch<float> block(step * columns);
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = smaller(step, rows - first);
    widen({from.from(first, 0).data, type, from.column_stride, block.data(), step, columns, count});
    transpose<float>(context, {block.data(), step, to + first * to_stride, to_stride, columns, count});
  }
}

void round_to_bfloat16(const Context& context, Strided<const float> from, uint16_t* to, int64_t to_stride, int64_t rows,
                       int64_t columns) {
  const auto round = context.target->matrix->round_to_bfloat16;
  if (from.column_stride == 1) return round({from.data, from.row_stride, to, to_stride, rows, columns});
  const Scratch<float> gathered(rows * columns);
  copy_matrix<float>(context, from, {gathered.data(), columns, 1}, rows, columns);
  round({gathered.data(), columns, to, to_stride, rows, columns});
}

void pack_pairs(const Context& context, const FloatMatrix& from, uint16_t* to, int64_t width, int64_t depth,
                int64_t columns) {
  if (from.row_stride == 1 && from.column_stride % 2 == 0)
    return transpose<int32_t>(context, {from.data, from.column_stride / 2, to, width, columns, depth / 2});
  for (int64_t k = 0; k < depth; k += 2) {
    const auto* const even = static_cast<const uint16_t*>(from.data) + k * from.row_stride;
    for (int64_t c = 0; c < columns; ++c) {
      to[k * width + 2 * c] = even[c];
      to[k * width + 2 * c + 1] = even[from.row_stride + c];
    }
  }
}

void pack_panels(const Context& context, const Panels& panels, const FloatMatrix& from, int64_t depth, float* to) {
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    const Range columns = panels.columns(panel);
    float* const packed = to + columns.begin * depth;
    if (columns.size() != panels.width(panel)) std::fill_n(packed, panels.width(panel) * depth, 0.0F);
    widen_matrix(context, from.from(0, columns.begin), packed, panels.width(panel), depth, columns.size());
  }
}

}  // namespace torch_ext
