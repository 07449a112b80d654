#include "bindings/registration.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "bindings/tensors.h"

namespace torch_ext {
namespace {

void cast_to_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCPU);
  const auto cast = [](const Tensor& tensor) {
    return tensor.defined() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble ? tensor.to(at::kFloat)
                                                                                                 : tensor;
  };
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& value = torch::jit::peek(*stack, i, arguments.size());
    if (value.isTensor() && arguments[i].alias_info() == nullptr) {
      value = cast(value.toTensor());
    } else if (value.isTensorList()) {
      std::vector<Tensor> tensors = value.toTensorVector();
      std::transform(tensors.begin(), tensors.end(), tensors.begin(), cast);
      value = tensors;
    }
  }
  op.callBoxed(stack);
}

}  // namespace

void register_forward_only(torch::Library& library, const char* name, Autocast autocast) {
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
  if (autocast == Autocast::to_float32) {
    library.impl(name, torch::dispatch(c10::DispatchKey::AutocastCPU,
                                       torch::CppFunction::makeFromBoxedFunction<cast_to_float32>()));
  }
}

}  // namespace torch_ext
