// Compiler vector types, for any CPU. The width and the dot product are parameters, so that tests can run the 16-lane
// kernels, and those on quads of bytes, anywhere.
#pragma once

#include "simd/traits.h"

#ifndef TORCH_EXT_GENERIC_BYTES
#define TORCH_EXT_GENERIC_BYTES 16
#define TORCH_EXT_GENERIC_QUAD_DOT none
#endif

namespace torch_ext::TORCH_EXT_TARGET {
inline constexpr int kVectorBytes = TORCH_EXT_GENERIC_BYTES;
inline constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
inline constexpr QuadDot kQuadDot = QuadDot::TORCH_EXT_GENERIC_QUAD_DOT;
}  // namespace torch_ext::TORCH_EXT_TARGET

#include "simd/vector.h"
