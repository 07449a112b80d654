#pragma once

#include <cstddef>
#include <cstdint>

namespace torch_ext::engine {

// The calling thread's memory for temporaries, which all of its plans share. It lasts until the next call.
// Fresh pages cost more than a fast network does, so it grows at once, and shrinks only after many smaller calls.
std::byte* arena_of_this_thread(int64_t bytes);

void release_arena();
int64_t arena_bytes();

}  // namespace torch_ext::engine
