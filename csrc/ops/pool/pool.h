// Pooling. A job gives the shape; its pointers and its rows are not used.
#pragma once

#include "ops/layer.h"

namespace torch_ext {

template <class T>
double pooling_work(const PoolJob<T>& job) {
  constexpr double kOperationsPerByte = 1.0 / 16;  // nominal: pooling waits on memory, not on arithmetic
  return static_cast<double>(job.images * job.vertical.output * job.horizontal.output * job.channels) * sizeof(T) *
         static_cast<double>(job.vertical.taps * job.horizontal.taps) * kOperationsPerByte;
}

template <class T>
RowGeometry pooling_rows(const PoolJob<T>& job, int64_t output_element_bytes) {
  return {.images = job.images,
          .window = job.vertical,
          .input_bytes = {job.horizontal.input * job.input_stride * int64_t{sizeof(T)}},
          .output_bytes = job.horizontal.output * job.output_stride * output_element_bytes};
}

template <class T>
const PoolKernels<T>& pool_kernels(const Context& context) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return context.target->common->pool_int8;
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return context.target->common->pool_uint8;
  } else {
    return context.floats<T>().pool;
  }
}

// Channels-last, which for one channel and strides of 1 is planes.
template <class T>
Prepared prepare_max_pool(const Context& context, const PoolJob<T>& job) {
  // The planar kernel visits every tap of a row, so it is spared windows that are mostly padding.
  const bool by_pixel = job.channels > 1 || job.input_stride != 1 || job.output_stride != 1 ||
                        job.horizontal.taps > 2 * job.horizontal.input;
  const auto kernel = by_pixel ? pool_kernels<T>(context).max_pixels : pool_kernels<T>(context).max_planes;
  const auto pool_rows = [job, kernel](Range rows, const Buffers& buffers) {
    PoolJob<T> part = job;
    part.input = static_cast<const T*>(buffers.inputs[0]);
    part.output = static_cast<T*>(buffers.output);
    part.rows = rows;
    kernel(part);
  };
  return split_layer(context, "max_pool", job.images * job.vertical.output, pooling_work(job), pool_rows,
                     pooling_rows(job, sizeof(T)));
}

// Channels-last.
template <class T>
Prepared prepare_average_pool(const Context& context, const PoolJob<T>& job, const Averaging& averaging) {
  constexpr int64_t kSlice = 64 / sizeof(T);  // channels; no two threads then read one cache line
  const int64_t rows = job.images * job.vertical.output;
  const bool by_channels = rows < context.threads.count;  // as in a mean over one whole image
  const CommonKernels* kernels = context.target->common;
  const auto pool = [=](Range items, const Buffers& buffers) {
    const int64_t first = by_channels ? items.begin * kSlice : 0;
    PoolJob<T> part = job;
    part.input = static_cast<const T*>(buffers.inputs[0]) + first;
    part.channels = by_channels ? smaller(items.end * kSlice, job.channels) - first : job.channels;
    part.rows = by_channels ? Range{0, rows} : items;
    Averaging into = averaging;
    into.output = static_cast<char*>(buffers.output) + first * (averaging.bytes ? 1 : 4);
    if constexpr (std::is_same_v<T, float>) {
      kernels->average_floats(part, into);
    } else {
      kernels->average_bytes(part, into);
    }
  };
  return split_layer(context, "average", by_channels ? ceil_div(job.channels, kSlice) : rows, pooling_work(job), pool,
                     by_channels ? RowGeometry{} : pooling_rows(job, averaging.bytes ? 1 : 4));
}

}  // namespace torch_ext
