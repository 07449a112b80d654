// Linear layers with int8 weights, whose inputs are rotated and rounded row by row. Sums are exact, so neither the
// thread count nor the number of rows changes a bit.
#pragma once

#include "ops/conv/packed_weights.h"
#include "ops/layer.h"

namespace torch_ext {

inline constexpr int64_t kLongestRotatedRow = 65'536;  // 255 * 128 times that fits int32

// What a row of activations is rounded to: up to 16 bits, bytes with one scale, or ByteGroups.
enum class RotatedInput : uint8_t { int16, bytes, groups };

// Each size is 1 or more. The residual lies like the output.
struct RotatedLinear {
  int64_t rows = 0, depth = 0, columns = 0;
  int64_t input_stride = 0, output_stride = 0;
  const int8_t* weight = nullptr;  // dense, columns x padded_depth
  const float* weight_scale = nullptr;
  FloatEpilogue<float> epilogue;
  RotatedInput input = RotatedInput::int16;

  int64_t padded_depth() const { return round_up(depth, kRotationBlock); }
};

// It does not depend on the number of rows. Rows with long tails need more than bytes with one scale.
RotatedInput choose_input(const Context& context, const RotatedLinear& linear, bool has_long_tails,
                          PackedWeights& kept);

// For a few rows of floats. It reads the weights where they lie.
bool suits_rotated_matvec(const RotatedLinear& linear);
Prepared prepare_rotated_matvec(const Context& context, const RotatedLinear& linear);

// For more. The first layer rounds the rows into a buffer of so many bytes, and the second takes that for its input.
int64_t rounded_bytes(const RotatedLinear& linear);
Prepared prepare_row_rounding(const Context& context, const RotatedLinear& linear);
Prepared prepare_rotated_gemm(const Context& context, const RotatedLinear& linear, PackedWeights& kept);

}  // namespace torch_ext
