#include "bindings/fingerprint.h"

#include <torch/library.h>

#include <bit>
#include <cstring>

#include "base/arithmetic.h"

namespace torch_ext {
namespace {

constexpr int64_t kWord = sizeof(uint64_t);
// Few cache lines are touched, since a whole network's samples are fetched from memory on every pass.
constexpr int64_t kSamples = 8;
constexpr int64_t kSampleBytes = 32;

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

void add_contents(Hash& hash, const Tensor& tensor, Reading reading) {
  const auto* data = static_cast<const char*>(tensor.const_data_ptr());
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  const int64_t bytes = (last + 1) * tensor.element_size();
  if (bytes <= kSamples * kSampleBytes || tensor.dim() <= 1 || (reading == Reading::thorough && tensor.is_inference()))
    return hash.add_all(data, bytes);
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    const char* first = data + (bytes - kSampleBytes) * sample / (kSamples - 1);
    for (int64_t at = 0; at < kSampleBytes; at += kWord) hash.add_word_at(first + at);
  }
}

int64_t thorough_fingerprint(at::TensorList tensors) {
  for (const Tensor& tensor : tensors) {
    if (!tensor.is_cpu() || !tensor.has_storage()) return 0;  // a weight that has left the CPU
  }
  return static_cast<int64_t>(fingerprint(tensors, Reading::thorough));
}

}  // namespace

uint64_t fingerprint(at::TensorList tensors, Reading reading) {
  Hash hash;
  for (const Tensor& tensor : tensors) {
    hash.add(std::bit_cast<uintptr_t>(tensor.const_data_ptr()));
    hash.add(tensor.is_inference() ? 0 : tensor._version());
    hash.add(static_cast<uint64_t>(tensor.scalar_type()));
    for (const int64_t size : tensor.sizes()) hash.add(size);
    for (const int64_t stride : tensor.strides()) hash.add(stride);
    if (tensor.numel() > 0) add_contents(hash, tensor, reading);
  }
  return hash.value;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_fingerprint(Tensor[] tensors) -> int", thorough_fingerprint);
}

}  // namespace torch_ext
