// Tensors in and out: their layouts, and the memory of results.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <stdexcept>

#include "base/shape.h"

namespace torch_ext {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using SymSizes = c10::SmallVector<c10::SymInt, 5>;

inline thread_local int64_t results_made = 0;  // on the CPU; tests tell by it that our kernels ran

// An uninitialised result on `like`'s device. On the CPU its memory is recycled.
Tensor new_output(const char* op, const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype,
                  at::MemoryFormat format = at::MemoryFormat::Contiguous);

inline Dims dims_of(at::IntArrayRef values) { return {values.begin(), values.end()}; }

// Of a tensor whose dimensions are batch, channels and one to three spatial ones.
Layout layout_of(const Tensor& tensor);

// Contiguous for a rank that has no such format.
inline at::MemoryFormat channels_last_format(int64_t rank) {
  return rank == 4   ? at::MemoryFormat::ChannelsLast
         : rank == 5 ? at::MemoryFormat::ChannelsLast3d
                     : at::MemoryFormat::Contiguous;
}

// The tensor itself if it is channels-last, or else a copy that is.
Tensor channels_last(const char* op, const Tensor& tensor);

inline bool given(const OptionalTensor& tensor) { return tensor.has_value() && tensor->defined(); }

// Each operator is one function for the CPU and Meta keys, which returns early on a Meta tensor.
inline bool has_work(const Tensor& output) { return output.is_cpu() && output.numel() > 0; }

// Runs a driver, and puts the operator's name before what it refuses.
template <class Run>
auto as_operator(const char* op, Run run) {
  try {
    return run();
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK(false, op, ": ", error.what());
  }
}

// Calls run(T{}) with T as float or double.
template <class Run>
void with_float_type(at::ScalarType dtype, Run run) {
  if (dtype == at::kFloat) return run(float{});
  run(double{});
}

}  // namespace torch_ext
