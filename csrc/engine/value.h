// The shape of a value. `Size` is int64_t for a plan, and a symbolic size where PyTorch only traces.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <vector>

namespace torch_ext::engine {

enum class Dtype : uint8_t { float32, uint8, boolean, int32, int8, other };

// With four or five sizes it is an image: batch, channels, and two or three more. Otherwise it is rows, and the
// channels come last.
template <class Size>
struct Shape {
  Dtype dtype = Dtype::float32;
  std::vector<Size> sizes;

  bool is_image() const { return sizes.size() == 4 || sizes.size() == 5; }
  size_t channel_dim() const { return is_image() ? 1 : sizes.size() - 1; }
  const Size& channels() const { return sizes[channel_dim()]; }
};

template <class Size>
struct SizeTraits {
  static bool equal(Size a, Size b) { return a == b; }
  static bool at_least(Size a, int64_t b) { return a >= b; }
  static std::optional<int64_t> known(Size size) { return size; }
};

template <class Size>
std::ostream& operator<<(std::ostream& out, const Shape<Size>& shape) {
  constexpr const char* kNames[] = {"float32", "uint8", "bool", "int32", "int8", "another dtype"};
  out << kNames[static_cast<int>(shape.dtype)] << " [";
  for (size_t dim = 0; dim < shape.sizes.size(); ++dim) out << (dim == 0 ? "" : ", ") << shape.sizes[dim];
  return out << "]";
}

}  // namespace torch_ext::engine
