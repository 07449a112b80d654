#pragma once

#include <immintrin.h>

#include "simd/traits.h"

namespace torch_ext::TORCH_EXT_TARGET {
inline constexpr int kVectorBytes = 16;
inline constexpr int kRegisters = 16;
inline constexpr QuadDot kQuadDot = QuadDot::none;
}  // namespace torch_ext::TORCH_EXT_TARGET

#include "simd/vector.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline __m128i raw(Ints value) { return bits_as<__m128i>(value); }

inline Floats max(Floats a, Floats b) { return _mm_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm_min_ps(a, b); }
inline Doubles max(Doubles a, Doubles b) { return _mm_max_pd(a, b); }
inline Doubles min(Doubles a, Doubles b) { return _mm_min_pd(a, b); }

inline Ints widen(LaneBytes bytes) { return bits_as<Ints>(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(bits_as<int>(bytes)))); }

inline Floats sqrt(Floats x) { return _mm_sqrt_ps(x); }

inline LaneBytes narrow(Ints value) {
  return bits_as<LaneBytes>(_mm_cvtsi128_si32(_mm_shuffle_epi8(raw(value), _mm_set1_epi32(0x0c080400))));
}

inline Ints dot_pairs(Ints sum, Ints a, Ints b) { return sum + bits_as<Ints>(_mm_madd_epi16(raw(a), raw(b))); }

inline Ints permute(Ints value, Ints indices) {
  return bits_as<Ints>(_mm_shuffle_epi8(raw(value), raw(indices * 0x04040404 + 0x03020100)));
}

inline bool any(Ints mask) { return _mm_testz_si128(raw(mask), raw(mask)) == 0; }

inline Ints insert_bytes(Ints lanes, const uint8_t* bytes, int position) {
  return lanes | (widen(load<LaneBytes>(bytes)) << (8 * position));
}

}  // namespace torch_ext::TORCH_EXT_TARGET
