// The operator that runs a whole stretch of layers. Its arguments are plain, so that TorchScript, export and
// AOTInductor all carry it.
#include "bindings/checks.h"
#include "bindings/guarded_allocator.h"
#include "bindings/plan_cache.h"
#include "bindings/profiler.h"

namespace torch_ext {

template <>
struct engine::SizeTraits<c10::SymInt> {
  static bool equal(const c10::SymInt& a, const c10::SymInt& b) { return a.sym_eq(b).expect_true(__FILE__, __LINE__); }
  static bool at_least(const c10::SymInt& a, int64_t b) { return a.sym_ge(b).expect_true(__FILE__, __LINE__); }
  static std::optional<int64_t> known(const c10::SymInt& size) { return size.maybe_as_int(); }
};

namespace {

constexpr const char* kName = "run_program";

Tensor new_result(const Tensor& like, engine::Dtype dtype, c10::SymIntArrayRef sizes, bool planar) {
  return new_output(kName, like, sizes, dtype == engine::Dtype::uint8 ? at::kByte : at::kFloat,
                    planar ? at::MemoryFormat::Contiguous : channels_last_format(std::ssize(sizes)));
}

std::vector<Tensor> trace(std::string_view text, at::TensorList inputs, at::TensorList weights) {
  const engine::Program program = engine::read_program(text);
  std::vector<engine::Shape<c10::SymInt>> given;
  for (const Tensor& input : inputs) given.push_back({dtype_of(input), input.sym_sizes().vec()});
  std::vector<engine::Shape<int64_t>> fixed;
  for (const Tensor& weight : with_2d_filters(weights)) {
    fixed.push_back({dtype_of(weight), {}});
    for (const c10::SymInt& size : weight.sym_sizes()) fixed.back().sizes.push_back(size.guard_int(__FILE__, __LINE__));
  }
  const auto shapes = engine::ShapeInference<c10::SymInt>(program, fixed).run(given);
  std::vector<Tensor> outputs;
  for (size_t index = 0; index < shapes.size(); ++index) {
    const engine::Step& step = program.steps[index];
    if (step.kind != engine::Kind::output) continue;
    outputs.push_back(new_result(inputs[0], shapes[index].dtype, shapes[index].sizes, step.planar[0] != 0));
  }
  return outputs;
}

std::vector<Tensor> run(std::string_view program, at::TensorList given, at::TensorList weights) {
  c10::SmallVector<Tensor, 4> inputs;
  c10::SmallVector<void*, 8> data;
  for (const Tensor& input : given) {
    inputs.push_back(input.dim() == 4 || input.dim() == 5 ? input : input.contiguous());
    data.push_back(const_cast<void*>(inputs.back().const_data_ptr()));
  }
  const Context context = aten_context();
  const auto plan = plan_for(context, program, inputs, weights);
  std::vector<Tensor> outputs;
  for (const auto& [shape, planar] : plan->outputs) {
    outputs.push_back(new_result(inputs[0], shape.dtype, c10::fromIntArrayRefSlow(shape.sizes), planar));
    data.push_back(outputs.back().data_ptr());
  }
  const auto observer = stage_observer();
  const auto allocate = guarded_allocator() != nullptr ? guarded_buffer : recycling() ? nullptr : make_buffer;
  engine::run_plan(context.threads, *plan, {data.data(), data.size()}, {observer.get(), allocate});
  return outputs;
}

// `weights` is optional, because AOTInductor passes an empty list as None.
std::vector<Tensor> run_program(std::string_view program, at::TensorList inputs,
                                const std::optional<c10::List<Tensor>>& given_weights) {
  TORCH_CHECK(!inputs.empty(), kName, ": inputs must hold at least one tensor");
  const std::vector<Tensor> weights = given_weights ? given_weights->vec() : std::vector<Tensor>{};
  for (const at::TensorList tensors : {inputs, at::TensorList(weights)}) {
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided && tensor.device() == inputs[0].device(), kName,
                  ": every tensor must be dense, and on the CPU");
    }
  }
  try {
    return as_operator(kName, [&] { return (inputs[0].is_cpu() ? run : trace)(program, inputs, weights); });
  } catch (const std::bad_alloc& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, kName, ": not enough memory: ", error.what());
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_operator<run_program>(library, "run_program(str program, Tensor[] inputs, Tensor[]? weights) -> Tensor[]");
}

}  // namespace torch_ext
