// The fields of what follows a sum: activation((sum * scale + bias) + residual), and its quantization.
#pragma once

#include "engine/planner.h"
#include "ops/conv/problem.h"
#include "ops/elementwise/elementwise.h"

namespace torch_ext::engine {

// The scale and zero point of each uint8 operand, and of a uint8 result.
struct QuantizationFields {
  explicit QuantizationFields(Fields& fields);

  bool empty() const { return inputs.empty() && output == kNone; }
  Dtype result_dtype() const { return output == kNone ? Dtype::float32 : Dtype::uint8; }
  void check(const Shapes& shapes, int64_t uint8_operands) const;

  std::optional<Quantization> of_operand(const Planner& planner, size_t index) const;
  std::optional<Quantization> of_result(const Planner& planner) const;

  Values inputs;
  Value output;
};

// What a layer borrows, and keeps alive.
struct Terms {
  FloatEpilogue<float> epilogue;
  std::vector<float> folded;
  std::vector<FilterPiece> pieces;
  std::shared_ptr<PackedWeights> packings;
};

// With `statistics`, a batch norm follows the bias, and `scale` and `shift` are its own.
struct EpilogueFields {
  explicit EpilogueFields(Fields& fields);

  bool has_vectors() const { return scale != kNone || bias != kNone || !statistics.empty() || slopes != kNone; }
  void check(const Shapes& shapes, Size channels) const;
  std::shared_ptr<Terms> terms(const Planner& planner, int64_t channels) const;

  Value residual, scale, bias, shift, slopes;
  Values statistics;
  double epsilon;
  Activation activation;
  QuantizationFields quantization;
};

}  // namespace torch_ext::engine
