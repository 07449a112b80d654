// Keeps the plans of each program and set of weights, for as long as those weights live and stay the same.
#pragma once

#include "bindings/weight_cache.h"
#include "engine/plan.h"

namespace torch_ext {

engine::Dtype dtype_of(const Tensor& tensor);

// A 1-D filter runs on images of height 1.
std::vector<Tensor> with_2d_filters(at::TensorList weights);

// All tensors are dense and on the CPU, and inputs that are no images are contiguous.
std::shared_ptr<const engine::Plan> plan_for(const Context& context, std::string_view program, at::TensorList inputs,
                                             at::TensorList weights);

// Drops the plans that use one of these weights, or one that has died.
void forget_plans(const Storages& storages);
void forget_all_plans();

}  // namespace torch_ext
