#pragma once

#include <span>

#include "base/dtype.h"
#include "base/shape.h"
#include "kernels/formats.h"

namespace torch_ext {

class PackedWeights;

enum class Border : uint8_t { constant, reflect, replicate };

template <class T>
struct Source {
  const T* data = nullptr;
  Layout layout;
  const T* padding_pixel = nullptr;  // what padding stands for in each channel; null for zero
  bool is_signed = false;            // staging shifts it by 128: int8 into uint8, or the other way for signed quads
  Border border = Border::constant;
};

// Some of a filter's output channels.
struct FilterPiece {
  const void* data = nullptr;
  Layout layout;
  int64_t channels = 0;
};

// Plain weights, as the user holds them.
struct Filter {
  const void* data = nullptr;
  Layout layout;
  bool is_signed = false;                    // int8 rather than uint8
  const int32_t* zero_points = nullptr;      // one for each output channel
  PackedWeights* kept = nullptr;             // null if no packing outlives the call
  int64_t part = 0;                          // tells apart the filters that are cut from one weight
  int64_t region = 0;                        // and those that are cut from one such part
  std::span<const FilterPiece> pieces = {};  // if there are any, they follow each other, and take the place of `data`
  Dtype narrow = Dtype::other;               // bfloat16 or float16, if a float32 layer's weights are that

  // Moves `data` on.
  template <class Weight>
  void skip(int64_t weights) {
    data = static_cast<const std::byte*>(data) + weights * (narrow != Dtype::other ? 2 : int64_t{sizeof(Weight)});
  }
};

// A residual has the output's layout, which is then channels-last.
template <class Input, class Epilogue>
struct Convolution {
  ConvShape shape;
  Source<Input> input;
  Filter filter;
  Epilogue epilogue;
  Layout output;
  bool int16 = false;            // the products of float32 may be rounded to it; once the layer is planned, they are
  bool bfloat16 = false;         // or to this, where the CPU has matrix registers
  bool paired = false;           // the plan has chosen paired products
  bool saturating = false;       // or SaturatingQuads
  bool has_small_bytes = false;  // most of its input is, as calibrated activations with a low zero point are
};

template <class F>
using ConvProblem = Convolution<typename F::Input, typename F::Epilogue>;

}  // namespace torch_ext
