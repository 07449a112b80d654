#pragma once

#include <arm_neon.h>

#include "simd/traits.h"

namespace torch_ext::TORCH_EXT_TARGET {
inline constexpr int kVectorBytes = 16;
inline constexpr int kRegisters = 32;
#ifdef __ARM_FEATURE_DOTPROD
inline constexpr QuadDot kQuadDot = QuadDot::signed_bytes;
#else
inline constexpr QuadDot kQuadDot = QuadDot::none;
#endif
}  // namespace torch_ext::TORCH_EXT_TARGET

#include "simd/vector.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }

inline Ints widen(LaneBytes bytes) {
  return bits_as<Ints>(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bits_as<uint32_t>(bytes))))));
}

inline Floats from_bfloat16(LaneHalves halves) { return bits_as<Floats>(vshll_n_u16(bits_as<uint16x4_t>(halves), 16)); }
inline Floats from_float16(LaneHalves halves) { return vcvt_f32_f16(bits_as<float16x4_t>(halves)); }
inline Floats sqrt(Floats x) { return vsqrtq_f32(x); }

inline LaneBytes narrow(Ints value) {
  const uint16x4_t halves = vmovn_u32(bits_as<uint32x4_t>(value));
  return bits_as<LaneBytes>(vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0));
}

inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const auto x = bits_as<int16x8_t>(a);
  const auto y = bits_as<int16x8_t>(b);
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

// The first of each pair, and then the second, for two widening products by element.
inline Ints pairs_for_broadcast(Ints pairs) {
  constexpr uint8x16_t kBytes = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  return bits_as<Ints>(vqtbl1q_u8(bits_as<uint8x16_t>(pairs), kBytes));
}

// Assembly, because GCC would broadcast into another register first, and copies the accumulators of the intrinsics.
inline Floats add_unit(Floats sum, Floats unit, Floats weights) {
  __asm__("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(unit), "w"(weights));
  return sum;
}
inline Doubles add_unit(Doubles sum, Doubles unit, Doubles weights) {
  __asm__("fmla %0.2d, %2.2d, %1.d[0]" : "+w"(sum) : "w"(unit), "w"(weights));
  return sum;
}
inline Ints add_pair(Ints sum, Ints unit, Ints weights) {
  __asm__("smlal %0.4s, %2.4h, %1.h[0]\n\tsmlal2 %0.4s, %2.8h, %1.h[1]" : "+&w"(sum) : "x"(unit), "w"(weights));
  return sum;
}

#ifdef __ARM_FEATURE_DOTPROD
inline Ints dot_quads(Ints sum, Ints a, Ints b) { return vdotq_s32(sum, bits_as<int8x16_t>(a), bits_as<int8x16_t>(b)); }
inline Ints add_quad(Ints sum, Ints unit, Ints weights) {
  __asm__("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(sum) : "w"(unit), "w"(weights));
  return sum;
}
#endif

// Only the first lane is read, so nothing need fill the others.
template <class V>
  requires(sizeof(V) == kVectorBytes)
inline V load_unit(const void* unit) {
  V value;
  __asm__("" : "=w"(value) : "0"(load<std::conditional_t<sizeof(Element<V>) == 4, float, double>>(unit)));
  return value;
}

inline Ints permute(Ints value, Ints indices) {
  return bits_as<Ints>(vqtbl1q_u8(bits_as<uint8x16_t>(value), bits_as<uint8x16_t>(indices * 0x04040404 + 0x03020100)));
}

inline bool any(Ints mask) { return vmaxvq_u32(bits_as<uint32x4_t>(mask)) != 0; }

inline Ints insert_bytes(Ints lanes, const uint8_t* bytes, int position) {
  return lanes | (widen(load<LaneBytes>(bytes)) << (8 * position));
}

}  // namespace torch_ext::TORCH_EXT_TARGET
