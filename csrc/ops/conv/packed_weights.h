#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/fork_safe_mutex.h"
#include "base/memory.h"
#include "base/shape.h"

namespace torch_ext {

// Names one arrangement of a weight. It holds nothing that depends on the input's size.
struct PackingKey {
  const void* kernel = nullptr;  // the kernel's entry in its target's table; null for the int8 summary
  int64_t groups = 1;
  int64_t run_taps = 1;
  int64_t part = 0;
  Extents cell{};  // the strides that Winograd's weights are arranged for
  bool operator==(const PackingKey&) const = default;
};

// Everything that is derived from one weight tensor. Threads may share it.
class PackedWeights {
 public:
  // `make` runs unlocked: two threads may both make the same packing, and one is dropped.
  template <class Make>
  Buffer get(const PackingKey& key, int64_t bytes, Make make) {
    if (Buffer found = find_or_add(key, nullptr, 0)) return found;
    return find_or_add(key, make(), bytes);
  }

  int64_t bytes() const {
    const std::scoped_lock lock(fork_safe_mutex<PackedWeights>());
    return bytes_;
  }

 private:
  Buffer find_or_add(const PackingKey& key, Buffer fresh, int64_t bytes) {
    const std::scoped_lock lock(fork_safe_mutex<PackedWeights>());
    for (const auto& [known, buffer] : packings_) {
      if (known == key) return buffer;
    }
    if (fresh) packings_.emplace_back(key, fresh);
    bytes_ += bytes;
    return fresh;
  }

  std::vector<std::pair<PackingKey, Buffer>> packings_;
  int64_t bytes_ = 0;
};

}  // namespace torch_ext
