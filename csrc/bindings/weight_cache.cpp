#include "bindings/weight_cache.h"

#include <algorithm>
#include <map>

#include "bindings/fingerprint.h"
#include "bindings/weak_storage.h"

namespace torch_ext {
namespace {

constexpr size_t kUsesPerWeight = 8;      // a weight whose zero points keep changing must not pile up packings
constexpr size_t kSweepPeriod = 512;      // calls between searches for dead weights, beyond one for each entry
constexpr size_t kElementsPerEntry = 16;  // packing this many takes as long as checking one entry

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
  WeakStorage storage;
  std::vector<Use> uses;
};

struct Cache {
  std::map<std::pair<const void*, int64_t>, Entry> entries;  // by storage and offset
  size_t calls = 0, new_elements = 0;                        // since the last sweep

  // A large new weight frees the dead ones at once. Small ones take turns, or n of them would cost n sweeps.
  void sweep_if_due(size_t elements) {
    new_elements += elements;
    const bool is_paid_for = elements > 0 && new_elements >= kElementsPerEntry * entries.size();
    if (++calls < kSweepPeriod + entries.size() && !is_paid_for) return;
    calls = new_elements = 0;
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

  const CacheLock<Cache> lock;
  auto& entries = cache().entries;
  auto entry = entries.find(key);  // its weight is alive, so the sweep leaves it
  cache().sweep_if_due(entry == entries.end() ? weight.numel() : 0);
  if (entry == entries.end()) entry = entries.emplace(key, Entry{WeakStorage(weight.storage()), {}}).first;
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
  const CacheLock<Cache> lock;
  std::erase_if(cache().entries, [&](const auto& entry) {
    return entry.second.storage.expired() || storages.contains(entry.first.first);
  });
}

void forget_all_weights() {
  const CacheLock<Cache> lock;
  cache().entries.clear();
}

int64_t packed_weight_bytes() {
  std::vector<std::shared_ptr<PackedWeights>> all;
  {
    const CacheLock<Cache> lock;
    for (const auto& [key, entry] : cache().entries) {
      for (const Use& use : entry.uses) all.push_back(use.packings);
    }
  }
  int64_t bytes = 0;
  for (const auto& packings : all) bytes += packings->bytes();
  return bytes;
}

}  // namespace torch_ext
