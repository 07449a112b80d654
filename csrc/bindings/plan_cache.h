// Keeps the plans of each program and set of weights, for as long as those weights live and stay the same.
#pragma once

#include "bindings/weight_cache.h"
#include "engine/plan.h"

namespace torch_ext {

Dtype dtype_of(const Tensor& tensor);
at::ScalarType scalar_type_of(Dtype dtype);

// A program's text with its hash. Eager calls name it by a handle, and so hash no text.
struct ProgramText {
  explicit ProgramText(std::string_view given) : text(given), hash(std::hash<std::string_view>{}(given)) {}

  std::string text;
  uint64_t hash;
};

int64_t register_program(std::string_view text);
void release_program(int64_t handle);
std::shared_ptr<const ProgramText> program_of(int64_t handle);

// All tensors are strided, and on the CPU.
std::shared_ptr<const engine::Plan> plan_for(const Context& context, const std::shared_ptr<const ProgramText>& program,
                                             at::TensorList inputs, at::TensorList weights, at::IntArrayRef sizes);

// Drops the plans that use one of these weights, or one that has died.
void forget_plans(const Storages& storages);
void forget_all_plans();

}  // namespace torch_ext
