#include "ops/indexing/scatter.h"

#include <string>

#include "ops/elementwise/strided_copy.h"

namespace torch_ext {

// A task copies the same part of every slice, so equal indices never race.
Prepared prepare_scatter(const Context& context, const Scatter& scatter) {
  Dims sizes = scatter.sizes;
  sizes[scatter.axis] = 1;
  const std::shared_ptr<const Layer> slice =
      prepare_strided_copy(context, sizes, scatter.source_strides, scatter.output_strides, scatter.element_bytes);
  const auto run = [p = scatter, slice](Range parts, const Buffers& buffers) {
    const auto index_at = [&](int64_t i) { return static_cast<const int64_t*>(buffers.inputs[1])[i * p.index_stride]; };
    for (int64_t i = 0; i < p.sizes[p.axis]; ++i) {
      if (index_at(i) < (p.wraps ? -p.limit : 0) || index_at(i) >= p.limit) {
        throw std::out_of_range("index out of range: " + std::to_string(index_at(i)) +
                                " is out of bounds for a dimension of size " + std::to_string(p.limit));
      }
    }
    for (int64_t i = 0; i < p.sizes[p.axis]; ++i) {
      const void* const from =
          static_cast<const std::byte*>(buffers.inputs[0]) + i * p.source_strides[p.axis] * p.element_bytes;
      void* const to = static_cast<std::byte*>(buffers.output) +
                       (index_at(i) + p.limit) % p.limit * p.output_strides[p.axis] * p.element_bytes;
      for (int64_t part = parts.begin; part < parts.end; ++part) slice->run(part, {.inputs = &from, .output = to});
    }
  };
  return split_layer(context, "scatter", slice->tasks, static_cast<double>(product_of(scatter.sizes)), run);
}

}  // namespace torch_ext
