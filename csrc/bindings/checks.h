// Argument checks. Each error names the operator, the argument, what was given and what would work.
#pragma once

#include <array>
#include <initializer_list>
#include <string_view>

#include "bindings/registration.h"
#include "bindings/tensors.h"
#include "bindings/threads.h"
#include "ops/elementwise/elementwise.h"

// Holds for symbolic sizes too, where it becomes a guard.
#define TORCH_EXT_CHECK_SIZE(condition, ...) TORCH_CHECK((condition).expect_true(__FILE__, __LINE__), __VA_ARGS__)

namespace torch_ext {

// Strides, paddings, dilations and window sizes stay below this, so that their products fit int64.
inline constexpr int64_t kLargestWindowValue = INT32_MAX;

// Of an output's elements, and of an input along one dimension. No tensor that fits an address space is larger,
// and products of it with a few small sizes stay inside int64.
inline constexpr int64_t kLargestSize = int64_t{1} << 44;

// As Python spells them, with "or" between.
std::string dtype_names(c10::ArrayRef<at::ScalarType> dtypes);

class Checks {
 public:
  // Tensors must be on the device of `first`.
  Checks(const char* op, const Tensor& first) : op(op), device_(first.device()) {}

  void rank(const char* name, const Tensor& tensor, int64_t wanted, const char* dimensions) const;
  void dtype(const char* name, const Tensor& tensor, std::initializer_list<at::ScalarType> allowed) const;
  void sizes(const char* name, const Tensor& tensor, c10::SymIntArrayRef wanted) const;

  // One value, or one for each of `count` (at most 3) dimensions, each at least `least`.
  std::array<int64_t, 3> per_dimension(const char* name, at::IntArrayRef values, int64_t count, int64_t least) const;

  Activation activation(std::string_view name, double low, double high) const;

  // A range is a float32 pair, a uint8 tensor's scale and zero point. Its values are read only on the CPU.
  Quantization range(const char* name, const Tensor& pair) const;
  std::optional<Quantization> range(const char* name, const OptionalTensor& pair) const;

  const char* const op;

 private:
  c10::Device device_;
};

}  // namespace torch_ext
