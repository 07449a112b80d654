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

// A program with one set of weights, and the plans that it has had. All tensors are strided, and on the CPU.
class CachedProgram {
 public:
  struct Entry;

  CachedProgram(const std::shared_ptr<const ProgramText>& text, at::TensorList inputs, at::TensorList weights);

  const engine::Program& program() const;
  std::shared_ptr<const engine::Plan> plan(const Context& context, at::TensorList inputs, at::IntArrayRef sizes,
                                           const engine::Numbers& capacities) const;

 private:
  std::shared_ptr<const engine::Plan> resized_plan(const Context& context, const engine::Call& call) const;

  at::TensorList weights_;
  std::shared_ptr<Entry> entry_;
};

inline thread_local int64_t plans_made = 0;  // for tests

// Drops the plans that use one of these weights, or one that has died.
void forget_plans(const Storages& storages);
void forget_all_plans();

}  // namespace torch_ext
