// What a product is computed in, and what happens to a finished sum.
#pragma once

#include <cstdint>

namespace torch_ext {

enum class ActivationKind : uint8_t {
  none,
  clamp,
  leaky_relu,
  hardsigmoid,
  hardswish,
  sigmoid,
  silu,
  gelu,
  gelu_tanh,
  quick_gelu,
  tanh,
  mish,
  elu,
  coarse_silu,  // to 2e-3 in a quantized layer, and otherwise exact
  coarse_gelu
};

// Those that take an exponential, which only float32 has.
constexpr bool is_smooth(ActivationKind kind) {
  using enum ActivationKind;
  return kind != none && kind != clamp && kind != leaky_relu && kind != hardsigmoid && kind != hardswish;
}

// Each of the many tile shapes holds its own copy of these, so they are only those that networks use most.
constexpr bool is_applied_in_registers(ActivationKind kind) {
  using enum ActivationKind;
  return kind == none || kind == clamp || kind == hardswish || kind == silu || kind == gelu;
}

struct Activation {
  ActivationKind kind = ActivationKind::none;
  double low = 0;  // clamp's lower bound, leaky_relu's slope, elu's alpha, or the factor inside quick_gelu's sigmoid
  double high = 0;
};

// output = activation(sum * scale + bias + residual * residual_scale). Null terms are left out.
// `scale` and `bias` are indexed by channel, and `residual` like `output`.
template <class T>
struct FloatEpilogue {
  T* output = nullptr;
  const T* scale = nullptr;
  const T* bias = nullptr;
  const T* residual = nullptr;
  T residual_scale = 1;
  Activation activation;
  const T* slopes = nullptr;  // PReLU's, by channel; they take the activation's place
};

enum class QuantOutput : uint8_t { int32, float32, bytes };

// y = float(sum + offset) * scale + bias + (residual - residual_zero) * residual_scale, each step rounded.
// An activation is followed by y *= after_activation. Bytes are round(clamp(y, low, high)) + zero_point.
struct QuantEpilogue {
  void* output = nullptr;
  QuantOutput type = QuantOutput::int32;
  const int32_t* offset = nullptr;
  const float* scale = nullptr;
  const float* bias = nullptr;
  const uint8_t* residual = nullptr;
  float residual_scale = 1;
  int32_t residual_zero = 0;
  Activation activation;
  float after_activation = 1;
  float low = 0;
  float high = 0;
  int32_t zero_point = 0;
  const float* slopes = nullptr;  // as in FloatEpilogue
};

// Calls run(output) with the epilogue's output as a pointer to elements of the right size.
template <class T, class Run>
void with_output(const FloatEpilogue<T>& epilogue, Run run) {
  run(epilogue.output);
}
template <class Run>
void with_output(const QuantEpilogue& epilogue, Run run) {
  if (epilogue.type == QuantOutput::bytes) return run(static_cast<uint8_t*>(epilogue.output));
  run(static_cast<int32_t*>(epilogue.output));
}

// A format names the types along a product. A tensor holds Inputs, which kernels read as KernelInputs. One multiply
// takes kUnit of those and kUnit Weights for each lane of Sums. Real is the float type in which weights are rearranged.
template <class T>
struct FloatFormat {
  using Input = T;
  using KernelInput = T;
  using Weight = T;
  using Sum = T;
  using Real = T;
  using Epilogue = FloatEpilogue<T>;
  static constexpr int kUnit = 1;
  static constexpr bool kInteger = false;
};

template <class KernelInputType, class WeightType>
struct IntegerFormat {
  using Input = uint8_t;
  using KernelInput = KernelInputType;
  using Weight = WeightType;
  using Sum = int32_t;
  using Real = float;
  using Epilogue = QuantEpilogue;
  static constexpr int kUnit = sizeof(Sum) / sizeof(KernelInput);
  static constexpr bool kInteger = true;
};

// Paired products of int16 take their units in groups of this many, of which the first two are a pair.
inline constexpr int kPairPeriod = 4;

// Floats that are rounded to 16 bits for one product. Each run of a row, and of a panel's columns, is led by its step:
// the float that one of its integers stands for. Sums become floats again at the end of each run.
struct Rounded {
  using KernelInput = int16_t;
  using Weight = int16_t;
  using Sum = float;
  using Epilogue = FloatEpilogue<float>;
  static constexpr int kUnit = 2;
  static constexpr int kLeadingUnits = 2;  // of a column's run: its step, and its term in paired products, negated
  static constexpr int kStep = -2;         // from a row's run

  // For paired products.
  static constexpr int kTerm = -4;                // likewise; an int32, negated
  static constexpr int kFits = -6;                // an int32 of all ones, or 0 if an element is too large
  static constexpr int kLargestPaired = 1 << 14;  // so that the sum of two elements fits
};

inline constexpr int kRotationBlock = 64;

// Rotated rows in 8 bits without VNNI. Every fourth value of a block belongs to one group, which has a whole number for
// a multiplier. The norms of a group and of its weights are bounded, so by Cauchy and Schwarz their product fits int16.
// The weights are the unsigned side. A row is followed by its step.
struct ByteGroups : FloatFormat<float> {
  using KernelInput = int8_t;
  using Weight = uint8_t;
  static constexpr int kUnit = 4;
  static constexpr int kGroups = 4;
  static constexpr int kWeightNorm = 240;  // weights that are scaled by their largest rarely have more
  static constexpr int kInputNorm = INT16_MAX / kWeightNorm;
  static constexpr int kWeightZero = 128;
  static constexpr int kLargestPair = 128;  // of two neighbours' magnitudes; 255 times that does not saturate

  // After a block's bytes, an int16 for each group: what cancels kWeightZero, and then the multiplier.
  static constexpr int kStarts = kRotationBlock, kMultipliers = kStarts + 2 * kGroups;
  static constexpr int kBlockBytes = kMultipliers + 2 * kGroups;

  // The value of a block that a column's `place`th weight multiplies. The first half serves groups 0 and 1.
  static constexpr int value_at(int place) {
    const int in_row = place % 32 / kUnit * 2 * kUnit + place / 32 * kUnit + place % kUnit;
    return in_row / 16 * 16 + in_row % 2 * 8 + in_row % 16 / 2;
  }
};

// Floats that are rounded to bfloat16 for one product. Only matrix registers multiply them.
struct Bfloat16Pairs : FloatFormat<float> {
  using KernelInput = uint16_t;
  using Weight = uint16_t;
  static constexpr int kUnit = 2;
};

// How Float32 rows lie for kernels/paired_gemm.h: scaled, in one run, and led by two more floats.
struct FloatPairs {
  static constexpr int kPeriod = 6;         // elements: a pair and a single one, with either sign
  static constexpr int kTerm = -2;          // what the row adds to every sum
  static constexpr int kStep = -1;          // the inverse of its scale; 0 if the row takes plain products
  static constexpr float kMostUneven = 16;  // mean square over squared mean magnitude; the error grows by its root
};

using Float32 = FloatFormat<float>;
using Float64 = FloatFormat<double>;
using Int16Pairs = IntegerFormat<int16_t, int16_t>;  // widened, so that no product saturates
using ByteQuads = IntegerFormat<uint8_t, int8_t>;    // VNNI

// Bytes without VNNI. kernels/saturation.h makes their products exact.
struct SaturatingQuads : ByteQuads {};

}  // namespace torch_ext
