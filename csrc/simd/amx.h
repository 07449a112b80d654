// AVX-512, and AMX's eight matrix registers, each of which holds 16 vectors.
// Assembly, because GCC 12's intrinsics do not say which memory they touch.
#pragma once

#include "simd/avx512.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline constexpr int kMatrixRows = 16;

// The registers work only while one of these lives. Other libraries on the thread give them other shapes.
class MatrixUnit {
 public:
  MatrixUnit() { __asm__ volatile("ldtilecfg %0" : : "m"(kShapes)); }
  ~MatrixUnit() { __asm__ volatile("tilerelease"); }
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;

 private:
  struct Shapes {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes{{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

template <int Register>
inline void clear_matrix() {
  __asm__ volatile("tilezero %%tmm%c0" : : "i"(Register));
}

// Strides count bytes. With Fetch::far, the rows do not displace others from L1.
template <int Register, Fetch Kind = Fetch::near>
inline void load_matrix(const void* from, int64_t stride) {
  if constexpr (Kind == Fetch::near) {
    __asm__ volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Register), "r"(from), "r"(stride) : "memory");
  } else {
    __asm__ volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(Register), "r"(from), "r"(stride) : "memory");
  }
}

template <int Register>
inline void store_matrix(void* to, int64_t stride) {
  __asm__ volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Register), "r"(to), "r"(stride) : "memory");
}

// Sums += Left x Right: of uint8 and int8 where Sum is int32, and of bfloat16 where it is float.
template <class Sum, int Sums, int Left, int Right>
inline void multiply_matrices() {
  if constexpr (std::is_same_v<Sum, float>) {
    __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  } else {
    __asm__ volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  }
}

// The lanes of `a` and then those of `b`, each rounded to the nearest. Subnormals become zero.
inline Vec<uint16_t> to_bfloat16(Floats a, Floats b) { return bits_as<Vec<uint16_t>>(_mm512_cvtne2ps_pbh(b, a)); }

}  // namespace torch_ext::TORCH_EXT_TARGET
