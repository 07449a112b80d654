#include "engine/arena.h"

#include "base/memory.h"

namespace torch_ext::engine {
namespace {

constexpr int64_t kAlwaysKept = 16 << 20;  // bytes
constexpr int64_t kPatience = 1024;        // calls that use under half of it; one model may make hundreds

struct Arena {
  Buffer memory;
  int64_t bytes = 0;
  int64_t small_calls = 0;
};
thread_local Arena arena;

}  // namespace

std::byte* arena_of_this_thread(int64_t bytes) {
  Arena& own = arena;
  own.small_calls = own.bytes > kAlwaysKept && 2 * bytes < own.bytes ? own.small_calls + 1 : 0;
  if (bytes > own.bytes || own.small_calls == kPatience) {
    own = {};
    const int64_t roomy = bytes + bytes / 4;  // for sizes that creep up; pages that are never touched cost nothing
    own = {make_buffer(roomy), roomy};
  }
  return static_cast<std::byte*>(own.memory.get());
}

void release_arena() { arena = {}; }
int64_t arena_bytes() { return arena.bytes; }

}  // namespace torch_ext::engine
