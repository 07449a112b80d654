#pragma once

#include "bindings/checks.h"

namespace torch_ext {

struct ConvOptions {
  at::IntArrayRef stride;
  at::IntArrayRef padding;  // may hold all begins, then all ends
  at::IntArrayRef dilation;
  int64_t groups;
};

struct ConvLayouts {
  Layout input, weight, output;
};

// A convolution's checked sizes. They may be symbolic until shape() is called.
class ConvGeometry {
 public:
  // The ranks are already known to agree.
  ConvGeometry(const Checks& checks, c10::SymIntArrayRef input, c10::SymIntArrayRef weight, const ConvOptions& options);

  c10::SymIntArrayRef output_sizes() const { return output_; }
  ConvShape shape() const;

 private:
  c10::SymIntArrayRef input_, weight_;
  int64_t dimensions_, groups_;
  std::array<int64_t, 3> stride_, dilation_, padding_{};
  SymSizes output_;
};

// Channels-last if the input or the weight is.
at::MemoryFormat conv_output_format(const Tensor& input, const Tensor& weight);

// A linear layer is a 1x1 convolution over one row of pixels. Its input and output are contiguous.
struct LinearGeometry {
  ConvShape shape;
  ConvLayouts layouts;
};
SymSizes linear_output_sizes(const Checks& checks, const Tensor& input, const Tensor& weight);
LinearGeometry linear_geometry(const Tensor& weight, const Tensor& output);

}  // namespace torch_ext
