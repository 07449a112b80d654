// A value of a plan: a dtype, sizes, strides and an address. Views only change these.
#pragma once

#include <optional>

#include "base/dims.h"
#include "base/dtype.h"
#include "base/shape.h"

namespace torch_ext::engine {

inline constexpr int64_t kNoBuffer = -1;

struct Address {
  int64_t buffer = kNoBuffer;
  int64_t offset = 0;  // bytes
  bool operator==(const Address&) const = default;
};

// An order lists dimensions as they lie in memory, the outermost first.
Dims contiguous_order(int64_t rank);
Dims order_with_last(int64_t rank, int64_t axis);  // with an axis of 1, it is channels-last
Dims strides_for(const Dims& sizes, const Dims& order);

struct Tensor {
  Dtype dtype = Dtype::float32;
  Dims sizes, strides;
  Address address;

  int64_t rank() const { return sizes.size(); }
  int64_t elements() const { return product_of(sizes); }
  int64_t bytes() const { return elements() * bytes_of(dtype); }

  // These disregard the strides of dimensions of size 1.
  bool has_strides(const Dims& others) const;
  bool is_dense() const { return has_strides(strides_for(sizes, order())); }
  Dims order() const;

  // The distance between rows, if `axis` is adjacent in memory and the other dimensions count evenly spaced rows.
  std::optional<int64_t> row_stride(int64_t axis) const;

  // Of a batch of images, as the layers of ops/ take it.
  Layout layout() const;

  Tensor permuted(const Dims& order) const;
  Tensor sliced(int64_t axis, int64_t start, int64_t length, int64_t step = 1) const;
  std::optional<Tensor> reshaped(const Dims& others) const;  // none where only a copy would do
  Dims broadcast_strides(int64_t to_rank) const;             // 0 where its size is 1
};

}  // namespace torch_ext::engine
