#include "bindings/operator_log.h"

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

namespace torch_ext {
namespace {

struct Log {
  std::optional<at::CallbackHandle> callback;
  int depth = 0;  // the operators that another one calls are part of it
  std::vector<controls::LoggedOperator> operators;
};
thread_local Log this_thread;

struct Call final : at::ObserverContext {
  std::vector<at::Tensor> inputs;
};

std::vector<at::Tensor> tensors_in(const auto& values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_nested())
      tensors.push_back(value.toTensor());
  }
  return tensors;
}

std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& function) {
  if (this_thread.depth++ > 0 || std::string_view(function.name()).starts_with("torch_ext::")) return nullptr;
  auto call = std::make_unique<Call>();
  call->inputs = tensors_in(function.inputs());
  return call;
}

void end(const at::RecordFunction& function, at::ObserverContext* context) {
  --this_thread.depth;
  const auto* const call = static_cast<const Call*>(context);
  if (call == nullptr) return;
  const auto outputs = tensors_in(function.outputs());
  const std::string name = function.name();
  const auto is_viewed = [&](const at::Tensor& input) { return input.has_storage() && input.is_alias_of(outputs[0]); };
  if (outputs.empty() || (!name.ends_with('_') && std::ranges::any_of(call->inputs, is_viewed))) return;
  controls::LoggedOperator& logged = this_thread.operators.emplace_back(name, outputs[0].sizes().vec());
  for (const at::Tensor& input : call->inputs) logged.inputs.push_back(input.sizes().vec());
}

}  // namespace

bool set_logging(bool on) {
  const bool was_on = this_thread.callback.has_value();
  if (on && !was_on) {
    this_thread.callback = at::addThreadLocalCallback(at::RecordFunctionCallback(begin, end)
                                                          .needsInputs(true)
                                                          .needsOutputs(true)
                                                          .scopes({at::RecordScope::FUNCTION}));
  } else if (!on && was_on) {
    at::removeCallback(*std::exchange(this_thread.callback, std::nullopt));
  }
  return was_on;
}

std::vector<controls::LoggedOperator> take_logged_operators() { return std::exchange(this_thread.operators, {}); }

}  // namespace torch_ext
