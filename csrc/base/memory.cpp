#include "base/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <new>
#include <string>
#include <string_view>
#include <utility>

#include "base/fork_safe_mutex.h"
#include "base/system.h"

namespace torch_ext {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kRecycledBytesCap = 64 * kMiB;  // holds the live activations of a large network
constexpr size_t kRecycledBlocksCap = 256;       // the cache of a deep decoder; it keeps the search for a block short
constexpr size_t kSmallestRecycled = 16 << 10;   // bytes; malloc serves smaller blocks from warm pages
constexpr size_t kHugePage = 2 * kMiB;
constexpr size_t kScratchStackBytes = 16 * kMiB;   // per thread; above what any ordinary layer takes
constexpr size_t kLargestBlock = size_t{1} << 47;  // the user address space

// Stands in the cache line before each block.
struct Header {
  size_t capacity;
  size_t mapped_bytes;  // 0 for a block from malloc
};
Header* header_of(void* block) { return reinterpret_cast<Header*>(static_cast<char*>(block) - kCacheLine); }
size_t capacity_of(void* block) { return block == nullptr ? 0 : header_of(block)->capacity; }

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(size_t bytes) : message_("torch_ext: cannot allocate " + std::to_string(bytes) + " bytes") {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;
};

// Large blocks are mapped directly: aligned requests would fragment malloc's heap.
void* map_huge_pages(size_t bytes) {
  void* mapping = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
  char* start = static_cast<char*>(mapping) + lead;
  if (lead != 0) munmap(mapping, lead);
  munmap(start + bytes, kHugePage - lead);
  system_prefer_huge_pages(start, bytes);
  return start;
}

void* fresh_block(size_t bytes) {
  if (bytes > kLargestBlock) throw OutOfMemory(bytes);
  constexpr int64_t kLargestPage = 64 << 10;
  const size_t total = bytes + kCacheLine;
  const size_t mapped = recycling() && total >= kHugePage ? round_up(static_cast<int64_t>(total), kLargestPage) : 0;
  void* start = nullptr;
  if (mapped != 0) {
    start = map_huge_pages(mapped);
  } else if (posix_memalign(&start, kCacheLine, total) != 0) {
    start = nullptr;
  }
  if (start == nullptr) throw OutOfMemory(bytes);
  new (start) Header{bytes, mapped};
  return static_cast<char*>(start) + kCacheLine;
}

class Recycler {
 public:
  // Never destroyed: tensors can outlive static destructors.
  static Recycler& instance() {
    static auto* const recycler = new Recycler;
    return *recycler;
  }

  // The newest block that fits is the likeliest to be in cache. Less than half of it goes unused: else a
  // network that halves its tensors would fill the larger blocks with the smaller ones, and then need new ones.
  void* take(size_t bytes) {
    const std::scoped_lock lock(fork_safe_mutex<Recycler>());
    for (size_t i = count_; i-- > 0;) {
      if (blocks_[i].capacity >= bytes && blocks_[i].capacity / 2 < bytes) return remove(i);
    }
    return nullptr;
  }

  void keep(void* block) {
    const size_t capacity = capacity_of(block);
    const std::scoped_lock lock(fork_safe_mutex<Recycler>());
    while (count_ == kRecycledBlocksCap || bytes_ + capacity > kRecycledBytesCap) free_block(remove(0));
    blocks_[count_++] = {block, capacity};
    bytes_ += capacity;
  }

  void clear() {
    const std::scoped_lock lock(fork_safe_mutex<Recycler>());
    while (count_ != 0) free_block(remove(count_ - 1));
  }

  size_t bytes() {
    const std::scoped_lock lock(fork_safe_mutex<Recycler>());
    return bytes_;
  }

 private:
  struct Idle {
    void* block;
    size_t capacity;
  };

  void* remove(size_t index) {
    const Idle idle = blocks_[index];
    std::copy(blocks_.data() + index + 1, blocks_.data() + count_, blocks_.data() + index);
    --count_;
    bytes_ -= idle.capacity;
    return idle.block;
  }

  std::array<Idle, kRecycledBlocksCap> blocks_{};  // oldest first
  size_t count_ = 0;
  size_t bytes_ = 0;
};

// It has no destructor, which every use would have to check for.
constinit thread_local ScratchStack scratch_stack;

void release_scratch() {
  if (scratch_stack.blocks == 0) free_block(std::exchange(scratch_stack, {}).base);
}

[[gnu::noinline]] ScratchBlock push_without_room(ScratchStack& stack, size_t bytes) {
  struct Owner {
    ~Owner() { release_scratch(); }
  };
  if (stack.base != nullptr || !recycling()) return {static_cast<char*>(allocate_block(bytes)), nullptr, nullptr};
  thread_local const Owner owner;
  stack.base = stack.top = static_cast<char*>(fresh_block(kScratchStackBytes));
  return push_scratch(bytes);
}

size_t whole_lines(size_t bytes) { return round_up(static_cast<int64_t>(bytes), kCacheLine); }

}  // namespace

bool recycling() {
  static const bool on = [] {
    const char* setting = std::getenv("TORCH_EXT_RECYCLE");
    return setting == nullptr || std::string_view(setting) != "0";
  }();
  return on;
}

void* allocate_block(size_t bytes) {
  if (bytes < kSmallestRecycled || bytes > kRecycledBytesCap || !recycling()) return fresh_block(bytes);
  // With some room, a block serves a tensor that grows from call to call, as a decoder's cache does.
  const size_t step = std::min(std::bit_floor(bytes) / 8, kHugePage / 8);
  void* block = Recycler::instance().take(bytes);
  return block != nullptr ? block : fresh_block((bytes + step - 1) / step * step);
}

void recycle_block(void* block) {
  const size_t capacity = capacity_of(block);
  if (!recycling() || capacity < kSmallestRecycled || capacity > kRecycledBytesCap) return free_block(block);
  Recycler::instance().keep(block);
}

void free_block(void* block) {
  if (block == nullptr) return;
  Header* header = header_of(block);
  if (header->mapped_bytes != 0) {
    munmap(header, header->mapped_bytes);
  } else {
    std::free(header);
  }
}

void release_idle_memory() {
  Recycler::instance().clear();
  release_scratch();
}

size_t recycled_bytes() { return Recycler::instance().bytes(); }

ScratchBlock push_scratch(size_t bytes) {
  ScratchStack& stack = scratch_stack;
  if (stack.base == nullptr || bytes >= kScratchStackBytes - (stack.top - stack.base))
    return push_without_room(stack, bytes);
  ++stack.blocks;
  char* const begin = std::exchange(stack.top, stack.top + whole_lines(bytes));
  return {begin, stack.top, &stack};
}

}  // namespace torch_ext
