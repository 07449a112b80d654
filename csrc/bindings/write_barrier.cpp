#include "bindings/write_barrier.h"

#include <ATen/MapAllocator.h>
#include <c10/core/impl/COW.h>

#include <atomic>

namespace torch_ext::write_barrier {
namespace {

std::atomic<c10::DeleterFnPtr> slice_deleter = nullptr;

// In older releases, a Python object that nobody uses holds no reference.
template <class Slot>
size_t references_from_python(const Slot& slot) {
  if constexpr (requires { slot.has_unique_reference(); }) {
    return slot.load_pyobj() != nullptr ? 1 : 0;
  } else {
    return 0;
  }
}

}  // namespace

bool has_other_holders(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const size_t own = tensor.is_view() && tensor._base().is_alias_of(tensor) ? 2 : 1;
  return storage.use_count() > own + references_from_python(*storage.unsafeGetStorageImpl()->pyobj_slot());
}

void recognize_slices_like(const c10::StorageImpl& slice) { slice_deleter = slice.data_ptr().get_deleter(); }

#if __has_include(<c10/core/StorageMaterializer.h>)

namespace {

bool is_private_mapping(const c10::DataPtr& data) {
  if (data.get_deleter() == slice_deleter && data.get_context() != nullptr)
    return is_private_mapping(static_cast<const c10::StorageImpl*>(data.get_context())->data_ptr());
  const at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(data);
  return mapping != nullptr && (mapping->flags() & (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM)) == 0;
}

}  // namespace

bool can_arm(const c10::StorageImpl& storage) {
  return c10::impl::cow::has_simple_data_ptr(storage) || is_private_mapping(storage.data_ptr());
}

// PyTorch removes the hook once it has run, which is all the news that we need.
void arm(c10::StorageImpl& storage) {
  if (!storage.has_materializer()) storage.set_materializer([](c10::StorageImpl*) {});
}

// Copy-on-write uses the same hook.
bool is_armed(const c10::StorageImpl& storage) {
  return storage.has_materializer() && !c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

#else

// A copy-on-write storage whose clone is gone becomes a plain one at the first write, with no copy.
bool can_arm(const c10::StorageImpl& storage) {
  return is_armed(storage) || c10::impl::cow::has_simple_data_ptr(storage);
}
void arm(c10::StorageImpl& storage) { c10::impl::cow::lazy_clone_storage(storage); }
bool is_armed(const c10::StorageImpl& storage) { return c10::impl::cow::is_cow_data_ptr(storage.data_ptr()); }

#endif

}  // namespace torch_ext::write_barrier
