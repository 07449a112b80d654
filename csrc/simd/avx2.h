#pragma once

#include <immintrin.h>

#include "simd/traits.h"

namespace torch_ext::TORCH_EXT_TARGET {
inline constexpr int kVectorBytes = 32;
inline constexpr int kRegisters = 16;
#ifdef __AVXVNNI__
inline constexpr QuadDot kQuadDot = QuadDot::unsigned_bytes;
#else
inline constexpr QuadDot kQuadDot = QuadDot::saturating;
#endif
}  // namespace torch_ext::TORCH_EXT_TARGET

#include "simd/vector.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline __m256i raw(Ints value) { return bits_as<__m256i>(value); }

// Masked stores are slow on AMD, so only loads take a mask.
template <class V>
  requires(sizeof(V) >= 16 && sizeof(Element<V>) >= 4)
inline V load_first(const void* from, int64_t count) {
  using Words = VecOf<int32_t, sizeof(V) / 4>;
  const auto mask = lane_indices<Words>() < static_cast<int32_t>(count * sizeof(Element<V>) / 4);
  if constexpr (sizeof(V) == 32) {
    return bits_as<V>(_mm256_maskload_ps(static_cast<const float*>(from), bits_as<__m256i>(mask)));
  } else {
    return bits_as<V>(_mm_maskload_ps(static_cast<const float*>(from), bits_as<__m128i>(mask)));
  }
}

template <class V>
  requires(sizeof(V) == kVectorBytes)
inline V in_register(V value) {
  __asm__("" : "+v"(value));
  return value;
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
inline VecOf<float, 4> fma(VecOf<float, 4> a, VecOf<float, 4> b, VecOf<float, 4> c) { return _mm_fmadd_ps(a, b, c); }
inline VecOf<double, 2> fma(VecOf<double, 2> a, VecOf<double, 2> b, VecOf<double, 2> c) {
  return _mm_fmadd_pd(a, b, c);
}

inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Doubles max(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
inline Doubles min(Doubles a, Doubles b) { return _mm256_min_pd(a, b); }

inline Ints widen(LaneBytes bytes) {
  return bits_as<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(bytes))));
}

inline Vec<int16_t> widen_to_int16(HalfBytes bytes) {
  return bits_as<Vec<int16_t>>(_mm256_cvtepu8_epi16(bits_as<__m128i>(bytes)));
}
inline Floats from_bfloat16(LaneHalves halves) {
  return bits_as<Floats>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits_as<__m128i>(halves)), 16));
}
inline Floats from_float16(LaneHalves halves) { return _mm256_cvtph_ps(bits_as<__m128i>(halves)); }
inline Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }

inline LaneBytes narrow(Ints value) {
  const __m256i halves = _mm256_shuffle_epi8(raw(value), _mm256_set1_epi32(0x0c080400));
  const __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return bits_as<LaneBytes>(_mm_cvtsi128_si64(joined));
}

inline void round_to_bytes(const Floats (&y)[4], const ByteBounds& bounds, LaneBytes (&bytes)[4]) {
  const auto whole = [&](int i) { return _mm256_cvtps_epi32(min(splat<Floats>(bounds.high), y[i])); };
  const __m256i low = _mm256_set1_epi16(static_cast<int16_t>(bounds.whole_low));
  const __m256i lowest = _mm256_set1_epi8(static_cast<char>(bounds.whole_low + bounds.zero_point));
  const auto pair = [&](int i) { return _mm256_subs_epi16(_mm256_packs_epi32(whole(i), whole(i + 1)), low); };
  const __m256i packed = _mm256_add_epi8(_mm256_packus_epi16(pair(0), pair(2)), lowest);
  const auto sorted =
      bits_as<Vec<int64_t>>(_mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  unroll<4>([&](int i) { bytes[i] = bits_as<LaneBytes>(int64_t{sorted[i]}); });
}

// Assembly, because GCC copies and spills the accumulators of the equivalent intrinsics.
inline Floats add_product(Floats sum, Floats a, Floats b) {
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
inline Doubles add_product(Doubles sum, Doubles a, Doubles b) {
  __asm__("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
#ifdef __AVXVNNI__
inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
inline Ints dot_quads(Ints sum, Ints a, Ints b) {
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
#else
inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  Ints products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}
// With both multiplies first, Zen 3 spreads the four instructions over its pipes 4% better.
inline void add_pair_to_both(Ints& first, Ints& second, Ints unit, Ints first_weights, Ints second_weights) {
  Ints products;
  __asm__("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
          : "+x"(first), "+x"(second), "=&x"(products), "+&x"(unit)
          : "x"(first_weights), "x"(second_weights));
}

// A tile leaves the ones no register. Told that they are read from memory, GCC would store the sums in each step.
inline Ints dot_saturating(Ints sum, Ints a, Ints b) {
  static constexpr Vec<int16_t> kOnes = Vec<int16_t>{} + 1;
  Ints products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd (%4), %1, %1\n\tvpaddd %1, %0, %0"
          : "+x"(sum), "=&x"(products)
          : "x"(a), "x"(b), "r"(&kOnes));
  return sum;
}

// Each int16 of `sums` gains the products of two unsigned bytes and two signed ones. Those saturate, and it wraps
// around.
inline Ints add_byte_pairs(Ints sums, Ints signed_bytes, Ints unsigned_bytes) {
  Ints products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
          : "+x"(sums), "=&x"(products)
          : "x"(unsigned_bytes), "x"(signed_bytes));
  return sums;
}
inline void add_byte_pairs_to_both(Ints& first, Ints& second, Ints unit, Ints first_weights, Ints second_weights) {
  Ints products;
  __asm__("vpmaddubsw %3, %4, %2\n\tvpmaddubsw %3, %5, %3\n\tvpaddw %2, %0, %0\n\tvpaddw %3, %1, %1"
          : "+x"(first), "+x"(second), "=&x"(products), "+&x"(unit)
          : "x"(first_weights), "x"(second_weights));
}

// dot_pairs, for a sum that has no register.
inline void add_pairs_in_memory(int32_t (&sum)[kLanes<int32_t>], Ints a, Ints b) {
  __asm__("vpmaddwd %2, %1, %1\n\tvpaddd %0, %1, %1\n\tvmovdqu %1, %0" : "+m"(sum), "+x"(a) : "x"(b));
}

// What dot_saturating falls short of dot_quads by. Each half's loss fits int16, so its sum may wrap around.
inline Ints saturation_loss(Ints a, Ints b) {
  const auto halves = [&](Ints own) { return bits_as<Vec<uint16_t>>(_mm256_maddubs_epi16(raw(own), raw(b))); };
  const auto lost = halves(a & 0x00ff00ff) + halves(a & ~0x00ff00ff) - halves(a);
  return bits_as<Ints>(_mm256_madd_epi16(bits_as<__m256i>(lost), _mm256_set1_epi16(1)));
}

// Bit i is set if either half of lane i holds bytes that add up to more than 256.
inline uint64_t may_saturate(Ints quads) {
  const __m256i sums = _mm256_maddubs_epi16(raw(quads), _mm256_set1_epi8(1));
  const Ints excess = bits_as<Ints>(_mm256_subs_epu16(sums, _mm256_set1_epi16(256)));
  return static_cast<uint32_t>(_mm256_movemask_ps(bits_as<__m256>(excess > 0)));
}
#endif

inline Ints permute(Ints value, Ints indices) {
  return bits_as<Ints>(_mm256_permutevar8x32_epi32(raw(value), raw(indices)));
}

inline Ints permute_within_halves(Ints value, Ints indices) {
  return bits_as<Ints>(_mm256_permutevar_ps(bits_as<__m256>(value), raw(indices)));
}

inline bool any(Ints mask) { return _mm256_testz_si256(raw(mask), raw(mask)) == 0; }

inline uint64_t nonzero_lanes(Floats value) {
  return static_cast<uint32_t>(_mm256_movemask_ps(_mm256_cmp_ps(value, Floats{}, _CMP_NEQ_UQ)));
}

inline Ints insert_bytes(Ints lanes, const uint8_t* bytes, int position) {
  const Ints sources = (lane_indices<Ints>() << (8 * position)) | ~(255 << (8 * position));  // -1 selects zero
  return lanes | bits_as<Ints>(_mm256_shuffle_epi8(_mm256_set1_epi64x(load<int64_t>(bytes)), raw(sources)));
}

}  // namespace torch_ext::TORCH_EXT_TARGET
