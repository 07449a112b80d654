// Keeps the plans of each program and set of weights, for as long as those weights live and stay the same.
#pragma once

#include "bindings/tensors.h"
#include "engine/plan.h"

namespace torch_ext {

engine::Dtype dtype_of(const Tensor& tensor);

// All tensors are dense and on the CPU, and inputs that are no images are contiguous.
std::shared_ptr<const engine::Plan> plan_for(const Context& context, std::string_view program, at::TensorList inputs,
                                             at::TensorList weights);

// `storage` is the address of a weight's StorageImpl.
void forget_plans(const void* storage);
void forget_all_plans();

}  // namespace torch_ext
