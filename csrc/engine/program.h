// A program names a stretch of layers and their plain weights. It holds no size, ISA, algorithm or packing, so a
// saved one runs on any CPU. docs/programs.md gives its text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/formats.h"

namespace torch_ext::engine {

inline constexpr int64_t kFormatVersion = 2;

enum class Kind : uint8_t {
  input,
  output,
  conv,
  linear,
  int8_conv,
  int8_linear,
  transposed_conv,
  int8_transposed_conv,
  max_pool,
  avg_pool,
  mean,
  pass,
  interleave,
  slice,
  flatten,
  unflatten,
  layer_norm,
  rms_norm,
  group_norm,
  softmax,
  attention,
  add,
  subtract,
  multiply,
  divide,
  resize,
  pixel_shuffle,
  gather,
};

// Empty where the step does not give it.
using Numbers = std::vector<int64_t>;
using Reals = std::vector<double>;

// One line. Its result is the value that has the line's number.
struct Step {
  Kind kind = Kind::input;
  std::string name;  // in the user's model

  Numbers inputs, residual, gate, mask;                                          // earlier values
  Numbers weight, bias, scale, ranges, output_range, statistics, shift, slopes;  // weights
  Numbers stride, padding, dilation, groups, kernel, extra, border;              // of a window
  Numbers ceil_mode, count_padding, channels, planar, axis, heads, causal, spelt_out, size, linear, align_corners,
      int16;
  Reals epsilon, factor;
  Activation activation, left, right;

  bool is_int8() const {
    return kind == Kind::int8_conv || kind == Kind::int8_linear || kind == Kind::int8_transposed_conv;
  }
  bool has_vectors() const { return !scale.empty() || !bias.empty() || !statistics.empty() || !slopes.empty(); }
  bool is_conv() const { return kind == Kind::conv || kind == Kind::int8_conv; }
  bool is_transposed() const { return kind == Kind::transposed_conv || kind == Kind::int8_transposed_conv; }

  // Every value that it reads.
  Numbers operands() const;
};

struct Program {
  std::vector<Step> steps;
  int64_t inputs = 0;
  int64_t weights = 0;
};

// Checks all that needs no tensor. Throws std::invalid_argument.
Program read_program(std::string_view text);

const char* kind_name(Kind kind);

}  // namespace torch_ext::engine
