// The operator that runs a program. Its arguments are plain, so that TorchScript, export and AOTInductor all carry it.
#include "bindings/appending.h"
#include "bindings/checks.h"
#include "bindings/guarded_allocator.h"
#include "bindings/plan_cache.h"
#include "bindings/profiler.h"
#include "bindings/traced_shapes.h"

namespace torch_ext {
namespace {

constexpr const char* kName = "run_program";

// The lists are optional, because AOTInductor passes an empty one as None.
using OptionalTensors = std::optional<c10::List<Tensor>>;

Tensor without_padding(const Tensor& list) {
  if (list.dim() != 1 || list.scalar_type() != at::kLong) return list;  // the program's check says so
  int64_t length = 0;
  while (length < list.size(0) && list.const_data_ptr<int64_t>()[length * list.stride(0)] >= 0) ++length;
  return list.narrow(0, 0, length);
}

std::vector<Tensor> run(const std::shared_ptr<const ProgramText>& text, std::vector<Tensor> inputs,
                        at::TensorList weights, at::IntArrayRef sizes) {
  std::vector<void*> data;
  data.reserve(2 * inputs.size());
  for (const Tensor& input : inputs) data.push_back(const_cast<void*>(input.const_data_ptr()));
  const CachedProgram cached(text, inputs, weights);
  for (const int64_t index : cached.program().padded_inputs) {
    if (index < std::ssize(inputs)) inputs[index] = without_padding(inputs[index]);
  }
  const Context context = aten_context();
  const SpareRoom room(cached.program(), inputs);
  const auto plan = cached.plan(context, inputs, sizes, room.capacities());
  std::vector<Tensor> outputs;
  for (const engine::Plan::Output& output : plan->outputs)
    data.push_back(outputs.emplace_back(room.make_output(kName, output, inputs)).data_ptr());
  const auto observer = stage_observer();
  const auto allocate = guarded_allocator() != nullptr ? guarded_buffer : recycling() ? nullptr : make_buffer;
  engine::run_plan(threads_to_run_on(context.threads), *plan, data, {observer.get(), allocate});
  return outputs;
}

std::vector<Tensor> run_or_trace(const std::shared_ptr<const ProgramText>& program, at::TensorList inputs,
                                 const OptionalTensors& given_weights, at::OptionalSymIntArrayRef given_sizes) {
  TORCH_CHECK(!inputs.empty(), kName, ": inputs must hold at least one tensor");
  const std::vector<Tensor> weights = given_weights ? given_weights->vec() : std::vector<Tensor>{};
  const c10::SymIntArrayRef sizes = given_sizes.value_or(c10::SymIntArrayRef{});
  for (const at::TensorList tensors : {inputs, at::TensorList(weights)}) {
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided && tensor.device() == inputs[0].device(), kName,
                  ": every tensor must be dense, and on the CPU");
    }
  }
  try {
    return as_operator(kName, [&] {
      return inputs[0].is_cpu() ? run(program, inputs.vec(), weights, C10_AS_INTARRAYREF_SLOW(sizes))
                                : trace_program(program->text, inputs, weights, sizes);
    });
  } catch (const std::bad_alloc& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, kName, ": not enough memory: ", error.what());
  } catch (const std::out_of_range& error) {
    TORCH_CHECK_INDEX(false, kName, ": ", error.what());
  }
}

std::vector<Tensor> run_text(std::string_view text, at::TensorList inputs, const OptionalTensors& weights,
                             at::OptionalSymIntArrayRef sizes) {
  return run_or_trace(std::make_shared<ProgramText>(text), inputs, weights, sizes);
}

std::vector<Tensor> run_handle(int64_t handle, at::TensorList inputs, const OptionalTensors& weights,
                               at::OptionalSymIntArrayRef sizes) {
  return run_or_trace(program_of(handle), inputs, weights, sizes);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string rest = "Tensor[] inputs, Tensor[]? weights, SymInt[]? sizes=None) -> Tensor[]";
  define_operator<run_text>(library, "run_program(str program, " + rest);
  define_operator<run_handle>(library, "run_program._by_handle(int handle, " + rest);
}

}  // namespace torch_ext
