// Compiler vector types: what Arm runs. The width and the dot product are parameters, so that tests
// can run the 16-lane and VNNI kernels and packings on any CPU.
#pragma once

#ifndef TORCH_EXT_GENERIC_BYTES
#define TORCH_EXT_GENERIC_BYTES 16
#define TORCH_EXT_GENERIC_QUAD_DOT false
#endif

namespace torch_ext::TORCH_EXT_TARGET {
inline constexpr int kVectorBytes = TORCH_EXT_GENERIC_BYTES;
inline constexpr bool kHasQuadDot = TORCH_EXT_GENERIC_QUAD_DOT;
#ifdef __aarch64__
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif
}  // namespace torch_ext::TORCH_EXT_TARGET

#include "simd/vector.h"

#if defined(__aarch64__) && TORCH_EXT_GENERIC_BYTES == 16
#include <arm_neon.h>

namespace torch_ext::TORCH_EXT_TARGET {

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }

inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const auto x = bits_as<int16x8_t>(a);
  const auto y = bits_as<int16x8_t>(b);
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

}  // namespace torch_ext::TORCH_EXT_TARGET
#endif
