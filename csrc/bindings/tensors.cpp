#include "bindings/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "base/memory.h"
#include "bindings/checks.h"
#include "bindings/guarded_allocator.h"
#include "ops/elementwise/relayout.h"

namespace torch_ext {
namespace {

class RecyclingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes == 0 ? nullptr : allocate_block(bytes);
    return {block, block, recycle_block, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return recycle_block; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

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
  ++results_made;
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
  const Relayout problem{{tensor.size(0), 1, tensor.size(2), tensor.size(3)},
                         tensor.size(1),
                         tensor.element_size(),
                         layout_of(tensor),
                         layout_of(copy)};
  run_layer(context, *prepare_relayout(context, problem), tensor.const_data_ptr(), copy.data_ptr());
  return copy;
}

}  // namespace torch_ext
