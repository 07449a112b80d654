#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/fork_safe_mutex.h"
#include "base/memory.h"
#include "ops/conv/int8_weights.h"

namespace torch_ext {

// Names one arrangement of a weight. It holds nothing that depends on the input's size.
struct PackingKey {
  const void* kernel = nullptr;  // the kernel's entry in its target's table
  int64_t groups = 1;
  int64_t run_taps = 1;
  int64_t part = 0;
  Extents cell{};  // the strides that Winograd's weights are arranged for
  int64_t region = 0;
  bool rounded = false;
  bool operator==(const PackingKey&) const = default;
};

struct Packing {
  Buffer memory;
  int64_t bytes = 0;
  bool known_finite = false;  // searched for NaNs and infinities, and free of them

  template <class Weight>
  const Weight* weights() const {
    return static_cast<const Weight*>(memory.get());
  }
};

// Everything that is derived from one weight tensor. Threads may share it.
// `make` runs unlocked: two threads may both make the same thing, and one is dropped.
class PackedWeights {
 public:
  // No other has had it. A packing that is made of several weights names the others by theirs.
  int64_t serial() const { return serial_; }

  template <class Make>
  Packing packing(const PackingKey& key, Make make) {
    return find_or_make(packings_, key, make);
  }

  template <class Make>
  std::shared_ptr<const WeightSummary> summary(const PackingKey& key, Make make) {
    return find_or_make(summaries_, key, make);
  }

  // Whether the weights have some property.
  template <class Check>
  bool verdict(const PackingKey& key, Check check) {
    return find_or_make(verdicts_, key, check);
  }

  int64_t bytes() const {
    const std::scoped_lock lock(fork_safe_mutex<PackedWeights>());
    int64_t total = 0;
    for (const auto& [key, packing] : packings_) total += packing.bytes;
    return total;
  }

 private:
  template <class Key, class Value, class Make>
  static Value find_or_make(std::vector<std::pair<Key, Value>>& table, const Key& key, Make make) {
    std::unique_lock lock(fork_safe_mutex<PackedWeights>());
    const auto find = [&] { return std::ranges::find(table, key, &std::pair<Key, Value>::first); };
    if (const auto found = find(); found != table.end()) return found->second;
    lock.unlock();
    Value made = make();
    lock.lock();
    const auto found = find();
    return found != table.end() ? found->second : table.emplace_back(key, std::move(made)).second;
  }

  static inline std::atomic<int64_t> count_ = 0;
  const int64_t serial_ = count_++;
  std::vector<std::pair<PackingKey, Packing>> packings_;
  std::vector<std::pair<PackingKey, std::shared_ptr<const WeightSummary>>> summaries_;
  std::vector<std::pair<PackingKey, bool>> verdicts_;
};

}  // namespace torch_ext
