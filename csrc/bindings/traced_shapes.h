#pragma once

#include "bindings/tensors.h"

namespace torch_ext {

// A program's results for tensors with no data, whose sizes may be symbolic. Throws as engine::Shapes does.
std::vector<Tensor> trace_program(std::string_view text, at::TensorList inputs, at::TensorList weights,
                                  c10::SymIntArrayRef sizes);

}  // namespace torch_ext
