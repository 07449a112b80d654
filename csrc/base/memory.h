#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/arithmetic.h"

namespace torch_ext {

inline constexpr int64_t kCacheLine = 64;

// Cache-line aligned blocks. Released ones are kept for reuse, up to a cap, because faulting in
// fresh pages costs more than a fast kernel does. Throws std::bad_alloc.
void* allocate_block(size_t bytes);
void recycle_block(void* block);
void free_block(void* block);

// False under TORCH_EXT_RECYCLE=0: every block has its exact size and is freed at once, so that sanitizers see each
// overrun.
bool recycling();

// Returns recycled blocks, and the calling thread's idle scratch, to the system.
void release_idle_memory();
size_t recycled_bytes();

// Long-lived memory, such as packed weights.
using Buffer = std::shared_ptr<void>;
inline Buffer make_buffer(int64_t bytes) { return {allocate_block(bytes), free_block}; }

void* push_scratch(size_t bytes);
void pop_scratch(void* block, size_t bytes);

// Uninitialised working memory for one scope. Each thread reuses its own, which stays in its cache.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : bytes_(checked_product(count, sizeof(T))), data_(static_cast<T*>(push_scratch(bytes_))) {}
  ~Scratch() { pop_scratch(data_, bytes_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  size_t bytes_;
  T* data_;
};

}  // namespace torch_ext
