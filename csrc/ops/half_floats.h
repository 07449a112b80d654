// bfloat16 and float16 are for storage. Arithmetic is in float32, except in matrix registers.
#pragma once

#include <bit>
#include <cmath>

#include "base/dtype.h"
#include "ops/copy.h"
#include "ops/panels.h"

namespace torch_ext {

// Both round to the nearest, and ties to even. They have no branch, so that loops over them run on vectors.
inline uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits & INT32_MAX) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

inline uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t size = bits & INT32_MAX;
  const uint32_t normal = (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  // Beside 0.5, a float's last bit is a float16's smallest step.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5F) - std::bit_cast<uint32_t>(0.5F);
  const uint32_t finite = size < 0x38800000 ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | (size > 0x7F800000 ? 0x7E00 : finite));
}

inline FloatType float_type(Dtype dtype) {
  return dtype == Dtype::bfloat16  ? FloatType::bfloat16
         : dtype == Dtype::float16 ? FloatType::float16
                                   : FloatType::float32;
}

// A matrix of any floating dtype.
struct FloatMatrix {
  const void* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t row_stride = 0, column_stride = 1;

  FloatMatrix from(int64_t row, int64_t column) const {
    return {static_cast<const std::byte*>(data) + (row * row_stride + column * column_stride) * bytes_of(dtype), dtype,
            row_stride, column_stride};
  }
  FloatMatrix transposed() const { return {data, dtype, column_stride, row_stride}; }
};

// Copies it to float32 with adjacent columns.
void widen_matrix(const Context& context, const FloatMatrix& from, float* to, int64_t to_stride, int64_t rows,
                  int64_t columns);

// The other way, for a target with matrix registers.
void round_to_bfloat16(const Context& context, Strided<const float> from, uint16_t* to, int64_t to_stride, int64_t rows,
                       int64_t columns);

// Writes bfloat16 as [depth / 2][width][2]. Either a row is adjacent, or a column is and `column_stride` is even.
void pack_pairs(const Context& context, const FloatMatrix& from, uint16_t* to, int64_t width, int64_t depth,
                int64_t columns);

// Writes `depth` rows of each panel's columns, padded with zeros.
void pack_panels(const Context& context, const Panels& panels, const FloatMatrix& from, int64_t depth, float* to);

}  // namespace torch_ext
