#include "bindings/fingerprint.h"

#include <torch/library.h>

#include <bit>
#include <chrono>
#include <cstring>
#include <string_view>
#include <unordered_map>

#include "bindings/threads.h"
#include "bindings/weak_storage.h"
#include "bindings/write_barrier.h"

namespace torch_ext {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kWord = sizeof(uint64_t);
constexpr int64_t kAlwaysRead = 512;  // bytes; finding a kept checksum costs as many cache misses
constexpr int64_t kChunk = 64 << 10;  // bytes that one thread hashes at a time
// A barrier trips before the write, which may still be going on in another thread.
constexpr auto kLongestWrite = std::chrono::milliseconds(250);

struct Hash {
  uint64_t value = 0;

  // Each step is a bijection, so that no single changed word goes unseen.
  void add(uint64_t word) { value = (std::rotl(value, 23) ^ word) * 0x9E3779B97F4A7C15U; }

  void add_word_at(const char* bytes, int64_t count = kWord) {
    uint64_t word = 0;
    std::memcpy(&word, bytes, count);
    add(word);
  }

  void add_all(std::string_view bytes) {
    std::array<Hash, 8> lanes;  // enough to hide the latency of the multiplies
    const int64_t block = kWord * std::ssize(lanes);
    const int64_t count = std::ssize(bytes);
    int64_t at = 0;
    for (; at + block <= count; at += block) {
      for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane].add_word_at(&bytes[at + lane * kWord]);
    }
    for (const Hash& lane : lanes) add(lane.value);
    for (; at < count; at += kWord) add_word_at(&bytes[at], smaller(kWord, count - at));
  }
};

uint64_t checksum(std::string_view bytes) {
  std::atomic<uint64_t> total = 0;
  const auto add_chunks = [&](Range chunks) {
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      Hash hash{static_cast<uint64_t>(chunk) + 1};
      hash.add_all(bytes.substr(chunk * kChunk, kChunk));
      total += hash.value;
    }
  };
  const int64_t chunks = ceil_div(std::ssize(bytes), kChunk);
  chunks > 2 ? aten_context().threads.split(chunks, add_chunks) : add_chunks({0, chunks});
  return total;
}

// From the first element to the last. Empty if the tensor has no memory on the CPU.
std::string_view bytes_of(const Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.has_storage() || tensor.numel() == 0) return {};
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  if ((tensor.storage_offset() + last + 1) * tensor.itemsize() > tensor.storage().nbytes()) return {};
  return {static_cast<const char*>(tensor.const_data_ptr()), (last + 1) * tensor.itemsize()};
}

// The checksums of the weights that lie in one storage.
class Watched {
 public:
  explicit Watched(const c10::Storage& storage) : storage_(storage) {}

  bool is_dead() const { return storage_.expired(); }
  bool has_other_holders() const { return has_other_holders_; }
  size_t kept() const { return checksums_.size(); }

  // Counts the times that the barrier was armed. It is 0 while no checksum may be kept.
  int64_t epoch(const Tensor& tensor, bool holders_are_tensors) {
    c10::StorageImpl& impl = *tensor.storage().unsafeGetStorageImpl();
    if (armed_ && write_barrier::is_armed(impl)) return epoch_;
    if (std::exchange(armed_, false)) {
      checksums_.clear();
      settled_ = Clock::now() + kLongestWrite;
    }
    const bool may_arm = write_barrier::can_arm(impl) && Clock::now() >= settled_;
    has_other_holders_ = may_arm && !holders_are_tensors && write_barrier::has_other_holders(tensor);
    if (!may_arm || has_other_holders_) return 0;
    write_barrier::arm(impl);
    armed_ = true;
    return ++epoch_;
  }

  std::optional<uint64_t> find(std::string_view bytes) const {
    for (const auto& [known, value] : checksums_) {
      if (known.data() == bytes.data() && known.size() == bytes.size()) return value;
    }
    return std::nullopt;
  }

  void keep(int64_t epoch, std::string_view bytes, uint64_t value) {
    if (armed_ && epoch == epoch_) checksums_.emplace_back(bytes, value);
  }

  void forget() { checksums_.clear(); }

 private:
  WeakStorage storage_;
  bool armed_ = false;
  bool has_other_holders_ = false;
  int64_t epoch_ = 0;
  c10::SmallVector<std::pair<std::string_view, uint64_t>, 1> checksums_;
  Clock::time_point settled_;
};

struct Registry {
  std::unordered_map<const void*, Watched> storages;
  size_t next_sweep = 0;
  std::atomic<int64_t> bytes_read = 0;

  Watched& of(const c10::Storage& storage) {
    if (storages.size() > next_sweep) {
      std::erase_if(storages, [](const auto& entry) { return entry.second.is_dead(); });
      next_sweep = 2 * storages.size() + 64;
    }
    return storages.try_emplace(storage.unsafeGetStorageImpl(), storage).first->second;
  }
};

Registry& registry() {
  static auto* const instance = new Registry;  // operators can run during static destruction
  return *instance;
}

uint64_t checksum_of(const Tensor& tensor) {
  const std::string_view bytes = bytes_of(tensor);
  if (std::ssize(bytes) <= kAlwaysRead) return checksum(bytes);
  CacheLock<Registry> lock;
  Watched& watched = registry().of(tensor.storage());
  const int64_t epoch = watched.epoch(tensor, false);
  if (const auto kept = watched.find(bytes)) return *kept;
  if (watched.has_other_holders()) registry().bytes_read += std::ssize(bytes);
  lock.unlock();
  const uint64_t value = checksum(bytes);
  lock.lock();
  watched.keep(epoch, bytes, value);
  return value;
}

// A network evicts all that describes its weights. These short loops have many misses in flight, where the work on one
// tensor after another would wait for each in turn.
void warm_descriptions(at::TensorList tensors) {
  uint64_t sum = 0;
  std::vector<const c10::StorageImpl*> storages;
  storages.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!tensor.is_cpu() || !tensor.has_storage()) continue;
    storages.push_back(impl.unsafe_storage().unsafeGetStorageImpl());
    sum += impl.version_counter().enabled() ? impl.version_counter().current_version() : 0;
  }
  for (const c10::StorageImpl* storage : storages) sum += storage->resizable() ? 1 : 0;
  const CacheLock<Registry> lock;
  for (const c10::StorageImpl* storage : storages) {
    if (const auto found = registry().storages.find(storage); found != registry().storages.end())
      sum += found->second.kept();
  }
  [[maybe_unused]] const volatile uint64_t used = sum;
}

// The caller knows that no array views these tensors' storages.
void arm_barriers(at::TensorList tensors) {
  const CacheLock<Registry> lock;
  for (const Tensor& tensor : tensors) {
    if (std::ssize(bytes_of(tensor)) > kAlwaysRead) registry().of(tensor.storage()).epoch(tensor, true);
  }
}

}  // namespace

uint64_t fingerprint(at::TensorList tensors) {
  warm_descriptions(tensors);
  Hash hash;
  for (const Tensor& tensor : tensors) {
    hash.add(tensor.key_set().raw_repr());
    if (!tensor.is_cpu() || !tensor.has_storage()) continue;
    hash.add(std::bit_cast<uintptr_t>(tensor.storage().data()) + tensor.storage_offset());
    hash.add(tensor.is_inference() ? 0 : tensor._version());
    hash.add(static_cast<uint64_t>(tensor.scalar_type()));
    for (const int64_t size : tensor.sizes()) hash.add(size);
    for (const int64_t stride : tensor.strides()) hash.add(stride);
    hash.add(checksum_of(tensor));
  }
  return hash.value;
}

std::vector<uintptr_t> storages_with_other_holders() {
  const CacheLock<Registry> lock;
  std::vector<uintptr_t> found;
  for (const auto& [address, watched] : registry().storages) {
    if (watched.has_other_holders() && !watched.is_dead()) found.push_back(std::bit_cast<uintptr_t>(address));
  }
  return found;
}

int64_t bytes_read_for_other_holders() { return registry().bytes_read; }

void forget_checksums() {
  const CacheLock<Registry> lock;
  for (auto& [address, watched] : registry().storages) watched.forget();
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_fingerprint(Tensor[] tensors) -> int",
              [](at::TensorList tensors) { return static_cast<int64_t>(fingerprint(tensors)); });
  library.def("_checksum(Tensor tensor) -> int",
              [](const Tensor& tensor) { return static_cast<int64_t>(checksum(bytes_of(tensor.contiguous()))); });
  library.def("_arm_barriers(Tensor[] tensors) -> ()", arm_barriers);
}

}  // namespace torch_ext
