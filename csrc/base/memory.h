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

// Scopes nest, so a thread's scratch is a stack, whose addresses are still in cache from the scope before.
struct ScratchStack {
  char* base = nullptr;
  char* top = nullptr;
  size_t blocks = 0;
};

// It remembers its stack, because a shared library takes a call to find a thread's variable.
struct ScratchBlock {
  char* begin;
  char* end;
  ScratchStack* stack;  // null for a block from allocate_block
};

ScratchBlock push_scratch(size_t bytes);

inline void pop_scratch(const ScratchBlock& block) {
  if (block.stack == nullptr) return recycle_block(block.begin);
  // A block that ends before a later one, as an optional one may, leaves a gap until the stack is empty.
  if (block.end == block.stack->top) block.stack->top = block.begin;
  if (--block.stack->blocks == 0) block.stack->top = block.stack->base;
}

// Uninitialised working memory for one scope. Each thread reuses its own, which stays in its cache.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : block_(push_scratch(checked_product(count, sizeof(T)))) {}
  ~Scratch() { pop_scratch(block_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T* data() const { return reinterpret_cast<T*>(block_.begin); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  const ScratchBlock block_;
};

}  // namespace torch_ext
