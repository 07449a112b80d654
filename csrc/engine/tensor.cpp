#include "engine/tensor.h"

#include <tuple>

namespace torch_ext::engine {

Dims contiguous_order(int64_t rank) {
  Dims order;
  while (order.size() < rank) order.push_back(order.size());
  return order;
}

Dims order_with_last(int64_t rank, int64_t axis) {
  Dims order = contiguous_order(rank);
  order.erase(axis);
  order.push_back(axis);
  return order;
}

Dims strides_for(const Dims& sizes, const Dims& order) {
  Dims strides = sizes;
  for (int64_t i = order.size() - 1, stride = 1; i >= 0; stride *= larger(1, sizes[order[i--]]))
    strides[order[i]] = stride;
  return strides;
}

bool Tensor::has_strides(const Dims& others) const {
  for (int64_t dim = 0; dim < rank(); ++dim) {
    if (sizes[dim] != 1 && strides[dim] != others[dim]) return false;
  }
  return true;
}

Dims Tensor::order() const {
  Dims result = contiguous_order(rank());
  std::ranges::sort(result, {}, [&](int64_t dim) { return std::tuple(-strides[dim], sizes[dim] == 1, dim); });
  return result;
}

std::optional<int64_t> Tensor::row_stride(int64_t axis) const {
  if (sizes[axis] != 1 && strides[axis] != 1) return std::nullopt;
  int64_t stride = sizes[axis];
  for (int64_t dim = rank() - 1, rows = 1; dim >= 0; --dim) {
    if (dim == axis || sizes[dim] == 1) continue;
    if (rows == 1) stride = strides[dim];
    if (strides[dim] != stride * rows) return std::nullopt;
    rows *= sizes[dim];
  }
  return stride;
}

Layout Tensor::layout() const {
  const auto stride = row_stride(1);
  return stride ? Layout{dense_strides(extents_of(sizes), *stride)} : layout_of(sizes, strides);
}

Tensor Tensor::permuted(const Dims& order) const {
  Tensor result = *this;
  for (int64_t dim = 0; dim < rank(); ++dim) {
    result.sizes[dim] = sizes[order[dim]];
    result.strides[dim] = strides[order[dim]];
  }
  return result;
}

Tensor Tensor::sliced(int64_t axis, int64_t start, int64_t length, int64_t step) const {
  Tensor result = *this;
  result.address.offset += start * strides[axis] * bytes_of(dtype);
  result.sizes[axis] = length;
  if (length > 1) result.strides[axis] *= step;
  return result;
}

// From the innermost on, each new dimension takes its elements from a run of old ones that lie evenly spaced.
std::optional<Tensor> Tensor::reshaped(const Dims& others) const {
  Tensor result{dtype, others, others, address};
  int64_t old = rank() - 1;
  int64_t left = 1;  // of the run
  int64_t stride = 1;
  for (int64_t dim = others.size() - 1; dim >= 0; --dim) {
    for (; others[dim] != 0 && left % others[dim] != 0; --old) {
      if (old < 0 || (left > 1 && sizes[old] != 1 && strides[old] != stride * left)) return std::nullopt;
      if (left == 1 && sizes[old] != 1) stride = strides[old];
      left *= sizes[old];
    }
    result.strides[dim] = stride;
    stride *= others[dim];
    left /= larger(1, others[dim]);
  }
  return result;
}

Dims Tensor::broadcast_strides(int64_t to_rank) const {
  Dims result = Dims::filled(to_rank - rank(), 0);
  for (int64_t dim = 0; dim < rank(); ++dim) result.push_back(sizes[dim] == 1 ? 0 : strides[dim]);
  return result;
}

}  // namespace torch_ext::engine
