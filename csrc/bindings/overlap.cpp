// Tells whether a write to some tensors could show in others.
#include <torch/library.h>

#include <algorithm>
#include <bit>

#include "bindings/tensors.h"

namespace torch_ext {
namespace {

// By their whole storages, of which two may lie in one array.
bool are_apart(at::TensorList written, at::TensorList others) {
  const auto is_dense = [](const Tensor& tensor) { return tensor.layout() == at::kStrided && tensor.has_storage(); };
  if (!std::ranges::all_of(written, is_dense) || !std::ranges::all_of(others, is_dense)) return false;
  const auto memory_of = [](const Tensor& tensor) {
    const auto begin = std::bit_cast<intptr_t>(tensor.storage().data());
    return Range{begin, begin + static_cast<int64_t>(tensor.storage().nbytes())};
  };
  std::vector<Range> taken(written.size());
  std::ranges::transform(written, taken.begin(), memory_of);
  std::erase_if(taken, [](Range each) { return each.size() == 0; });
  std::ranges::sort(taken, {}, &Range::begin);
  if (std::ranges::adjacent_find(taken, [](Range a, Range b) { return b.begin < a.end; }) != taken.end()) return false;
  return std::ranges::none_of(others, [&](const Tensor& tensor) {
    const Range own = memory_of(tensor);
    const auto next = std::ranges::upper_bound(taken, own.begin, {}, &Range::end);
    return next != taken.end() && next->begin < own.end;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_are_apart(Tensor[] written, Tensor[] others) -> bool", are_apart);
}

}  // namespace torch_ext
