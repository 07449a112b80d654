#include "bindings/runtime.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "base/memory.h"
#include "bindings/checks.h"
#include "bindings/guarded_allocator.h"
#include "ops/copy.h"
#include "ops/settings.h"

#if !defined(_OPENMP) && !defined(__clang_analyzer__)
#error "Without -fopenmp, at::parallel_for is silently serial"
#endif

namespace torch_ext {
namespace {

void run_on_aten_pool(int64_t parts, Threads::Body body, const void* context) {
  at::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) body(context, part);
  });
}

class RecyclingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes == 0 ? nullptr : allocate_block(bytes);
    return {block, block, recycle_block, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return recycle_block; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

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

Context aten_context() {
  return current_context({at::in_parallel_region() ? 1 : at::get_num_threads(), run_on_aten_pool});
}

Tensor new_output(const char* op, const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype,
                  at::MemoryFormat format) {
  const auto known = c10::asIntArrayRefSlowOpt(sizes);
  if (known) {
    double elements = 1;
    for (const int64_t size : *known) elements *= static_cast<double>(larger(size, 1));
    TORCH_CHECK(elements <= static_cast<double>(kLargestSize), op, ": an output of size ", *known,
                " is too large; the limit is 2^44 elements, so check the input size and padding");
  }
  if (!like.is_cpu() || !known) return at::empty_symint(sizes, like.options().dtype(dtype), format);
  static auto* const recycling = new RecyclingAllocator;  // tensors can outlive static destructors
  c10::Allocator* allocator = guarded_allocator() != nullptr ? guarded_allocator() : recycling;
  try {
    return at::detail::empty_generic(*known, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, format);
  } catch (const std::bad_alloc&) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, op, ": not enough memory for an output of size ", *known);
  }
}

Layout layout_of(const Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  // A dimension of size 1 may carry any stride. It gets the one that a dense tensor would have.
  Layout layout{{}, sizes[1] == 1 ? 1 : strides[1]};
  int64_t dense = layout.channel_stride == 1 ? sizes[1] : 1;
  for (int axis = kWidth; axis >= kBatch; --axis) {
    const int64_t dim = axis == kBatch ? 0 : tensor.dim() - (kAxes - axis);
    const bool present = (axis == kBatch || dim >= 2) && sizes[dim] > 1;
    layout.strides[axis] = present ? strides[dim] : dense;
    if (present) dense = strides[dim] * sizes[dim];
  }
  return layout;
}

Tensor channels_last(const char* op, const Tensor& tensor) {
  if (tensor.is_contiguous(at::MemoryFormat::ChannelsLast)) return tensor;
  Tensor copy = new_output(op, tensor, tensor.sym_sizes(), tensor.scalar_type(), at::MemoryFormat::ChannelsLast);
  if (copy.numel() == 0) return copy;
  const Context context = aten_context();
  const Layout from = layout_of(tensor);
  const Layout to = layout_of(copy);
  const int64_t height = tensor.size(2);
  const auto copy_rows = [&]<class T>(T* output) {
    context.threads.worth(static_cast<double>(copy.numel()) / 2).split(tensor.size(0) * height, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end;) {
        const Extents at{row / height, 0, row % height, 0};
        const int64_t count = smaller(rows.end - row, height - at[kHeight]);
        copy_pixels(context, static_cast<const T*>(tensor.const_data_ptr()) + offset_of(at, from.strides), from,
                    output + offset_of(at, to.strides), to, {1, 1, count, tensor.size(3)}, tensor.size(1));
        row += count;
      }
    });
  };
  if (copy.element_size() == 1) {
    copy_rows(static_cast<uint8_t*>(copy.data_ptr()));
  } else {
    with_float_type(copy.scalar_type(), [&]<class T>(T) { copy_rows(copy.data_ptr<T>()); });
  }
  return copy;
}

void register_forward_only(torch::Library& library, const char* name, Autocast autocast) {
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
  if (autocast == Autocast::to_float32) {
    library.impl(name, torch::dispatch(c10::DispatchKey::AutocastCPU,
                                       torch::CppFunction::makeFromBoxedFunction<cast_to_float32>()));
  }
}

}  // namespace torch_ext
