// Tells the compile backend whether the tensors that it folded are still what they were.
#include <bit>
#include <cstring>

#include "bindings/runtime.h"

namespace torch_ext {
namespace {

constexpr int64_t kWord = sizeof(uint64_t);
constexpr int64_t kReadWhole = 4096;  // bytes; so few cost no more than samples do
constexpr int64_t kSamples = 16;

struct Hash {
  uint64_t value = 0;

  // Each step is a bijection, so that no single changed word goes unseen.
  void add(uint64_t word) { value = (std::rotl(value, 23) ^ word) * 0x9E3779B97F4A7C15U; }

  void add_word_at(const char* bytes, int64_t count = kWord) {
    uint64_t word = 0;
    std::memcpy(&word, bytes, count);
    add(word);
  }

  void add_all(const char* bytes, int64_t count) {
    std::array<Hash, 8> lanes;  // enough to hide the latency of the multiplies
    const int64_t block = kWord * std::ssize(lanes);
    int64_t at = 0;
    for (; at + block <= count; at += block) {
      for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane].add_word_at(bytes + at + lane * kWord);
    }
    for (const Hash& lane : lanes) add(lane.value);
    for (; at < count; at += kWord) add_word_at(bytes + at, smaller(kWord, count - at));
  }
};

// A version tells of most writes. Batch norm bumps none for its statistics, and inference tensors have none, so
// vectors and those are read whole. Samples catch a write to all of a matrix through .data or NumPy.
int64_t fingerprint(at::TensorList tensors) {
  Hash hash;
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.is_cpu() && tensor.has_storage(), "_fingerprint: takes dense CPU tensors");
    const auto* data = static_cast<const char*>(tensor.const_data_ptr());
    hash.add(std::bit_cast<uintptr_t>(data));
    hash.add(tensor.is_inference() ? 0 : tensor._version());
    if (tensor.numel() == 0) continue;
    int64_t last = 0;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
    const int64_t bytes = (last + 1) * tensor.element_size();
    if (bytes <= kReadWhole || tensor.dim() <= 1 || tensor.is_inference()) {
      hash.add_all(data, bytes);
      continue;
    }
    for (int64_t sample = 0; sample < kSamples; ++sample) {
      hash.add_word_at(data + (bytes - kWord) * sample / (kSamples - 1));
    }
  }
  return static_cast<int64_t>(hash.value);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) { library.def("_fingerprint(Tensor[] tensors) -> int", fingerprint); }

}  // namespace torch_ext
