#pragma once

// GCC 12 warns of the undefined operand inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "simd/traits.h"

namespace torch_ext::TORCH_EXT_TARGET {
inline constexpr int kVectorBytes = 64;
inline constexpr int kRegisters = 32;
#ifdef __AVX512VNNI__
inline constexpr QuadDot kQuadDot = QuadDot::unsigned_bytes;
#else
inline constexpr QuadDot kQuadDot = QuadDot::none;
#endif
}  // namespace torch_ext::TORCH_EXT_TARGET

#include "simd/vector.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline __m512i raw(Ints value) { return bits_as<__m512i>(value); }

template <class V>
inline uint64_t byte_mask(int64_t count) {
  return _bzhi_u64(~uint64_t{0}, count * sizeof(Element<V>));
}

template <class V>
  requires(sizeof(V) >= 16)
inline V load_first(const void* from, int64_t count) {
  if constexpr (sizeof(V) == 64) {
    return bits_as<V>(_mm512_maskz_loadu_epi8(byte_mask<V>(count), from));
  } else if constexpr (sizeof(V) == 32) {
    return bits_as<V>(_mm256_maskz_loadu_epi8(byte_mask<V>(count), from));
  } else {
    return bits_as<V>(_mm_maskz_loadu_epi8(byte_mask<V>(count), from));
  }
}

template <class V>
  requires(sizeof(V) >= 16)
inline void store_first(void* to, V value, int64_t count) {
  if constexpr (sizeof(V) == 64) {
    _mm512_mask_storeu_epi8(to, byte_mask<V>(count), bits_as<__m512i>(value));
  } else if constexpr (sizeof(V) == 32) {
    _mm256_mask_storeu_epi8(to, byte_mask<V>(count), bits_as<__m256i>(value));
  } else {
    _mm_mask_storeu_epi8(to, byte_mask<V>(count), bits_as<__m128i>(value));
  }
}

template <class V>
  requires(sizeof(V) == kVectorBytes)
inline V in_register(V value) {
  __asm__("" : "+v"(value));
  return value;
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
inline VecOf<float, 8> fma(VecOf<float, 8> a, VecOf<float, 8> b, VecOf<float, 8> c) { return _mm256_fmadd_ps(a, b, c); }
inline VecOf<float, 4> fma(VecOf<float, 4> a, VecOf<float, 4> b, VecOf<float, 4> c) { return _mm_fmadd_ps(a, b, c); }
inline VecOf<double, 4> fma(VecOf<double, 4> a, VecOf<double, 4> b, VecOf<double, 4> c) {
  return _mm256_fmadd_pd(a, b, c);
}
inline VecOf<double, 2> fma(VecOf<double, 2> a, VecOf<double, 2> b, VecOf<double, 2> c) {
  return _mm_fmadd_pd(a, b, c);
}

inline Floats add_in_order(Floats sum, Floats a, Floats b) {
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Doubles max(Doubles a, Doubles b) { return _mm512_max_pd(a, b); }
inline Doubles min(Doubles a, Doubles b) { return _mm512_min_pd(a, b); }

inline Ints widen(LaneBytes bytes) { return bits_as<Ints>(_mm512_cvtepu8_epi32(bits_as<__m128i>(bytes))); }
inline Vec<int16_t> widen_to_int16(HalfBytes bytes) {
  return bits_as<Vec<int16_t>>(_mm512_cvtepu8_epi16(bits_as<__m256i>(bytes)));
}
inline Floats from_bfloat16(LaneHalves halves) {
  return bits_as<Floats>(bits_as<Ints>(_mm512_cvtepu16_epi32(bits_as<__m256i>(halves))) << 16);
}
inline Floats from_float16(LaneHalves halves) { return _mm512_cvtph_ps(bits_as<__m256i>(halves)); }
inline Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }

inline LaneBytes narrow(Ints value) { return bits_as<LaneBytes>(_mm512_cvtepi32_epi8(raw(value))); }

inline void round_to_bytes(const Floats (&y)[4], const ByteBounds& bounds, LaneBytes (&bytes)[4]) {
  const auto whole = [&](int i) { return _mm512_cvtps_epi32(min(splat<Floats>(bounds.high), y[i])); };
  const __m512i low = _mm512_set1_epi16(static_cast<int16_t>(bounds.whole_low));
  const __m512i lowest = _mm512_set1_epi8(static_cast<char>(bounds.whole_low + bounds.zero_point));
  const auto pair = [&](int i) { return _mm512_subs_epi16(_mm512_packs_epi32(whole(i), whole(i + 1)), low); };
  const __m512i packed = _mm512_add_epi8(_mm512_packus_epi16(pair(0), pair(2)), lowest);
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const __m512i sorted = _mm512_permutexvar_epi32(order, packed);
  bytes[0] = bits_as<LaneBytes>(_mm512_castsi512_si128(sorted));
  bytes[1] = bits_as<LaneBytes>(_mm512_extracti32x4_epi32(sorted, 1));
  bytes[2] = bits_as<LaneBytes>(_mm512_extracti32x4_epi32(sorted, 2));
  bytes[3] = bits_as<LaneBytes>(_mm512_extracti32x4_epi32(sorted, 3));
}

// Assembly, because GCC copies and spills the accumulators of the equivalent intrinsics.
#ifdef __AVX512VNNI__
inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline Ints add_in_order(Ints sum, Ints a, Ints b) {
  __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline Ints dot_quads(Ints sum, Ints a, Ints b) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  Ints products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}
#endif

inline Ints permute(Ints value, Ints indices) {
  return bits_as<Ints>(_mm512_permutexvar_epi32(raw(indices), raw(value)));
}

inline bool any(Ints mask) { return _mm512_test_epi32_mask(raw(mask), raw(mask)) != 0; }

inline uint64_t nonzero_lanes(Floats value) { return _mm512_cmp_ps_mask(value, Floats{}, _CMP_NEQ_UQ); }

inline Ints insert_bytes(Ints lanes, const uint8_t* bytes, int position) {
  const __m512i repeated = _mm512_broadcast_i32x4(bits_as<__m128i>(load<LaneBytes>(bytes)));
  const __m512i sources = raw(lane_indices<Ints>() * 0x01010101);
  return bits_as<Ints>(_mm512_mask_shuffle_epi8(raw(lanes), 0x1111111111111111ULL << position, repeated, sources));
}

inline Floats max_or_nan(Floats a, Floats b) {
  return _mm512_mask_max_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
