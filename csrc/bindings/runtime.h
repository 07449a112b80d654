// What every binding takes from PyTorch: its threads, its tensors and its dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <torch/library.h>

#include <stdexcept>

#include "ops/context.h"

namespace torch_ext {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using SymSizes = c10::SmallVector<c10::SymInt, 5>;

// The settings of the moment, on PyTorch's own thread pool.
Context aten_context();

// An uninitialised result on `like`'s device. On the CPU its memory is recycled.
Tensor new_output(const char* op, const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype,
                  at::MemoryFormat format = at::MemoryFormat::Contiguous);

// Of a tensor whose dimensions are batch, channels and one to three spatial ones.
Layout layout_of(const Tensor& tensor);

// The tensor itself if it is channels-last, or else a copy that is.
Tensor channels_last(const char* op, const Tensor& tensor);

inline bool given(const OptionalTensor& tensor) { return tensor.has_value() && tensor->defined(); }

// Each operator is one function for the CPU and Meta keys, which returns early on a Meta tensor.
inline bool has_work(const Tensor& output) { return output.is_cpu() && output.numel() > 0; }

// Runs a driver, and puts the operator's name before what it refuses.
template <class Run>
void as_operator(const char* op, Run run) {
  try {
    run();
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

enum class Autocast : uint8_t { to_float32, untouched };

// Makes backward raise, and sets what autocast does to the arguments.
void register_forward_only(torch::Library& library, const char* name, Autocast autocast);

template <auto Function>
void define_operator(torch::Library& library, const std::string& schema, Autocast autocast = Autocast::to_float32) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(Function)));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(Function)));
  register_forward_only(library, name.c_str(), autocast);
}

}  // namespace torch_ext
