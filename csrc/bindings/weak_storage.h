// How a cache holds the storages of weights. In older releases of torch, dropping the last weak reference to one
// destroys its Python object. That takes the GIL and runs callbacks, so it must wait until the cache is unlocked.
#pragma once

#include <c10/core/Storage.h>

#include <utility>
#include <vector>

#include "base/fork_safe_mutex.h"

namespace torch_ext {

// While it lives, no other storage can take the address. Destroy one only in the scope of a CacheLock.
class WeakStorage {
 public:
  explicit WeakStorage(const c10::Storage& storage) : pointer_(storage.getWeakStorageImpl()) {}
  WeakStorage(WeakStorage&&) noexcept = default;
  WeakStorage& operator=(WeakStorage&&) = delete;
  ~WeakStorage() { dropped().push_back(std::move(pointer_)); }

  bool expired() const { return pointer_.expired(); }
  const void* address() const { return pointer_._unsafe_get_target(); }

  static void release_dropped() { const auto released = std::exchange(dropped(), {}); }

 private:
  using Pointer = c10::weak_intrusive_ptr<c10::StorageImpl>;

  static std::vector<Pointer>& dropped() {
    thread_local std::vector<Pointer> pointers;
    return pointers;
  }

  Pointer pointer_;
};

template <class Cache>
class CacheLock : public std::unique_lock<std::mutex> {
 public:
  CacheLock() : unique_lock(fork_safe_mutex<Cache>()) {}
  ~CacheLock() {
    if (owns_lock()) unlock();
    WeakStorage::release_dropped();
  }
};

}  // namespace torch_ext
