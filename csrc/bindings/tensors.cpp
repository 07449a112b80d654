#include "bindings/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "base/memory.h"
#include "bindings/checks.h"
#include "bindings/guarded_allocator.h"
#include "ops/elementwise/strided_copy.h"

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

Layout layout_of(const Tensor& tensor) { return layout_of(dims_of(tensor.sizes()), dims_of(tensor.strides())); }

Tensor channels_last(const char* op, const Tensor& tensor) {
  if (tensor.is_contiguous(at::MemoryFormat::ChannelsLast)) return tensor;
  Tensor copy = new_output(op, tensor, tensor.sym_sizes(), tensor.scalar_type(), at::MemoryFormat::ChannelsLast);
  if (copy.numel() == 0) return copy;
  const Context context = aten_context();
  const Prepared layer = prepare_strided_copy(context, dims_of(tensor.sizes()), dims_of(tensor.strides()),
                                              dims_of(copy.strides()), tensor.element_size());
  run_layer(context, *layer, tensor.const_data_ptr(), copy.data_ptr());
  return copy;
}

}  // namespace torch_ext
