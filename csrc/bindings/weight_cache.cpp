#include "bindings/weight_cache.h"

#include <algorithm>
#include <map>

#include "bindings/fingerprint.h"

namespace torch_ext {
namespace {

constexpr size_t kUsesPerWeight = 8;   // a weight whose zero points keep changing must not pile up packings
constexpr int64_t kSweepPeriod = 512;  // calls between searches for dead weights; a miss searches at once

struct Geometry {
  at::ScalarType dtype;
  c10::SmallVector<int64_t, 10> sizes_and_strides;
  bool operator==(const Geometry&) const = default;
};

struct Use {
  Geometry geometry;
  std::string purpose;
  uint64_t contents;
  std::shared_ptr<PackedWeights> packings;
};

struct Entry {
  // While this lives, no other storage can take the address that the entry is filed under.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::vector<Use> uses;
};

struct Cache {
  std::map<std::pair<const void*, int64_t>, Entry> entries;  // by storage and offset
  int64_t calls = 0;

  void sweep() {
    std::erase_if(entries, [](const auto& entry) { return entry.second.storage.expired(); });
  }
};

Cache& cache() {
  static auto* const instance = new Cache;  // operators can run during static destruction
  return *instance;
}

}  // namespace

std::shared_ptr<PackedWeights> packings_of(const Tensor& weight, std::string_view use) {
  const uint64_t contents = fingerprint(weight);
  Geometry geometry{weight.scalar_type(), {weight.sizes().begin(), weight.sizes().end()}};
  geometry.sizes_and_strides.append(weight.strides().begin(), weight.strides().end());
  const std::pair<const void*, int64_t> key{weight.storage().unsafeGetStorageImpl(), weight.storage_offset()};

  const std::scoped_lock lock(fork_safe_mutex<Cache>());
  auto& entries = cache().entries;
  if (++cache().calls % kSweepPeriod == 0) cache().sweep();
  auto entry = entries.find(key);
  if (entry == entries.end()) {
    cache().sweep();
    entry = entries.emplace(key, Entry{weight.storage().getWeakStorageImpl(), {}}).first;
  }
  std::vector<Use>& uses = entry->second.uses;
  for (Use& known : uses) {
    if (known.geometry != geometry || known.purpose != use) continue;
    if (known.contents != contents) {
      known.packings = std::make_shared<PackedWeights>();
      known.contents = contents;
    }
    return known.packings;
  }
  if (uses.size() == kUsesPerWeight) uses.erase(uses.begin());
  uses.push_back({geometry, std::string(use), contents, std::make_shared<PackedWeights>()});
  return uses.back().packings;
}

void forget_weights(const Storages& storages) {
  const std::scoped_lock lock(fork_safe_mutex<Cache>());
  std::erase_if(cache().entries, [&](const auto& entry) {
    return entry.second.storage.expired() || storages.contains(entry.first.first);
  });
}

void forget_all_weights() {
  const std::scoped_lock lock(fork_safe_mutex<Cache>());
  cache().entries.clear();
}

int64_t packed_weight_bytes() {
  std::vector<std::shared_ptr<PackedWeights>> all;
  {
    const std::scoped_lock lock(fork_safe_mutex<Cache>());
    for (const auto& [key, entry] : cache().entries) {
      for (const Use& use : entry.uses) all.push_back(use.packings);
    }
  }
  int64_t bytes = 0;
  for (const auto& packings : all) bytes += packings->bytes();
  return bytes;
}

}  // namespace torch_ext
