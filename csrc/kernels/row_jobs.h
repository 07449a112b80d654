// The arguments of the kernels that work on rows of float32, with no weights to pack. Strides count elements.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"
#include "kernels/formats.h"

namespace torch_ext {

// output = activation((x - mean) / deviation * weight + bias) for each row of x = input + residual.
struct NormJob {
  const float* input = nullptr;
  int64_t input_stride = 0;
  const float* residual = nullptr;  // it lies like the output
  float* output = nullptr;
  int64_t output_stride = 0;
  Range rows;
  int64_t columns = 0;
  const float* weight = nullptr;
  const float* bias = nullptr;
  int64_t span = 1;    // adjacent columns that share a weight, as the pixels of a plane do
  int64_t groups = 1;  // rows that follow each other with weights of their own
  float epsilon = 0;
  bool centred = true;  // an RMS norm takes the mean for 0
  Activation activation;
};

// For each channel of some pixels: a value to measure from, the mean from there, and the sum of squared deviations.
struct MomentsJob {
  const float* input = nullptr;
  int64_t stride = 0;
  int64_t pixels = 0;
  int64_t channels = 0;
  float* moments = nullptr;  // [3][channels]
};

// output = activation((input - centre) * scale + shift), with terms for each channel.
struct CentringJob {
  const float* input = nullptr;
  int64_t input_stride = 0;
  float* output = nullptr;
  int64_t output_stride = 0;
  int64_t pixels = 0;
  int64_t channels = 0;
  const float* terms = nullptr;  // [3][channels]
  Activation activation;
};

// Over each of the rows, or else over each of the columns.
struct SoftmaxJob {
  const float* input = nullptr;
  int64_t input_stride = 0;
  float* output = nullptr;
  int64_t output_stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

enum class Mask : uint8_t { none, floats, booleans };

// Turns one block of attention's scores into weights, and brings the sums of earlier blocks to the same scale.
struct ScoresJob {
  float* scores = nullptr;  // rows of whole vectors
  int64_t stride = 0;
  int64_t rows = 0;
  int64_t keys = 0;
  int64_t visible = 0;  // keys, to the first row. Each further row sees one more
  Mask mask_type = Mask::none;
  const void* mask = nullptr;  // floats to add, or booleans that keep a key
  int64_t mask_stride = 0;
  bool booleans_hide = false;  // they do that instead, and even to a NaN, as masked_fill does
  float* peaks = nullptr;      // for each row, the largest score so far
  float* totals = nullptr;     // and the sum of its weights
  float* sums = nullptr;       // and of its weighted values, in whole vectors
  int64_t sums_stride = 0;
};

// output[r] is the dot product of `vector` and row r of `matrix`.
template <class T>
struct DotsJob {
  const T* vector = nullptr;
  const T* matrix = nullptr;
  int64_t stride = 0;
  int64_t rows = 0;
  int64_t depth = 0;
  T* output = nullptr;
};

// True is 1, and false is 0.
enum class Function : uint8_t {
  activation,
  negate,
  abs,
  exp,
  log,
  sqrt,
  sin,
  cos,
  erf,
  floor,
  round,
  add,
  subtract,
  multiply,
  divide,
  maximum,
  minimum,
  power,
  equal,
  not_equal,
  less,
  less_equal,
  where,
};

// In place.
struct ActivationJob {
  float* values = nullptr;
  int64_t stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  Activation activation;
};

// output = function(operands), which may be written over one of those.
struct ElementwiseJob {
  struct Operand {
    const float* data = nullptr;
    int64_t row_stride = 0;
    bool is_broadcast = false;  // along a row
  };
  Operand operands[3];
  Function function = Function::activation;
  Activation activation = {};
  float* output = nullptr;
  int64_t output_stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

enum class FloatType : uint8_t { float32, bfloat16, float16 };

// Copies a matrix of such floats to one of float32.
struct WidenJob {
  const void* input = nullptr;
  FloatType type = FloatType::float32;
  int64_t input_stride = 0;
  float* output = nullptr;
  int64_t output_stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

// Rounds a matrix of float32 to one of bfloat16.
struct Bfloat16Job {
  const float* input = nullptr;
  int64_t input_stride = 0;
  uint16_t* output = nullptr;
  int64_t output_stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

// sums[row][column] is the product of a few rows and some columns of weights, which are read once, where they lie.
struct MatvecJob {
  const float* input = nullptr;
  int64_t input_stride = 0;
  int64_t rows = 0;
  const void* weights = nullptr;
  FloatType type = FloatType::float32;
  int64_t weight_stride = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  float* sums = nullptr;  // rows of whole vectors
  int64_t sums_stride = 0;
};

// Rotates each block of a row, and rounds it so that its largest magnitude is `limit`. The kernel returns what 1 then
// stands for, which is NaN unless the row is finite. The scratch and the output take whole blocks.
struct RotateJob {
  const float* input = nullptr;
  int64_t length = 0;
  float* scratch = nullptr;
  float limit = 0;
  int16_t* halves = nullptr;
  uint8_t* bytes = nullptr;  // they take the place of `halves`, and have a zero point
  int32_t zero_point = 0;
  bool grouped = false;  // as ByteGroups are; `halves` then gets each byte times its multiplier
};

// The rows of both sides are dense, and whole blocks.
struct Int8MatvecJob {
  int16_t* input = nullptr;  // it is reordered
  int64_t rows = 0;
  const int8_t* weights = nullptr;
  int64_t depth = 0;
  int64_t columns = 0;
  int32_t* sums = nullptr;  // rows of whole vectors
  int64_t sums_stride = 0;
};

// Overwrites each sum with the float (sum + offset) * column's step * row's step.
struct ScaleSumsJob {
  int32_t* sums = nullptr;  // rows of whole vectors
  int64_t stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  const float* row_steps = nullptr;
  int64_t steps_stride = 0;
  const int32_t* offsets = nullptr;  // whole vectors, or none
  const float* column_steps = nullptr;
};

// Pixel x of a dense row is input pixel lower[x], moved towards upper[x] by shares[x]. Nearest has no shares.
struct StretchJob {
  const float* input = nullptr;
  int64_t input_stride = 0;
  int64_t input_width = 0;
  int64_t channels = 0;
  const int32_t* lower = nullptr;  // both rise
  const int32_t* upper = nullptr;
  const float* shares = nullptr;
  int64_t width = 0;
  float* output = nullptr;
  int64_t output_stride = channels;
};

// A weighted sum of one, two or four dense rows of pixels.
struct BlendJob {
  const float* rows[4] = {};
  float weights[4] = {};
  int64_t count = 1;
  int64_t channels = 0;
  float* output = nullptr;
  int64_t pixels = 1;
  int64_t output_stride = 0;
};

// One step of one sequence. The gates lie in PyTorch's order, and come in two parts: the input's and the state's.
struct CellJob {
  const float* from_input = nullptr;
  const float* from_state = nullptr;
  int64_t size = 0;
  float* hidden = nullptr;
  float* cell = nullptr;  // null in a GRU
  float* output = nullptr;
};

// Writes `length` floats of each row, times `balance`, as a run of `padded` Rounded operands. The run's step goes
// before it, and up to a cache line of zeros after it. The step is NaN for a row that only float32 can multiply.
struct RoundRowsJob {
  const float* input = nullptr;
  const int64_t* input_rows = nullptr;
  int64_t rows = 0;
  int64_t length = 0, padded = 0;
  const float* balance = nullptr;
  int16_t* output = nullptr;
  int64_t output_stride = 0;
  bool are_probabilities = false;  // of a softmax: tiny ones count as zero, and equal ones are no offset
  bool paired = false;             // it writes what paired products need too
};

// A panel of float weights: `depth` rows of `width`, which is whole vectors.
struct FloatPanel {
  const float* weights = nullptr;
  int64_t depth = 0;
  int64_t width = 0;
};

// Writes a panel, times `balance` for each row, as a run of `padded` Rounded weights.
struct RoundColumnsJob {
  FloatPanel panel;
  int64_t padded = 0;
  const float* balance = nullptr;
  int16_t* output = nullptr;
  bool paired = false;  // they suit paired products too
};

}  // namespace torch_ext
