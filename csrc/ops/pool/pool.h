// Pooling of dense tensors. Both functions ignore job.rows, and pool all of them.
#pragma once

#include "ops/context.h"

namespace torch_ext {

template <class T, class Kernel>
void pool_rows(const Context& context, const PoolJob<T>& job, const Kernel& kernel) {
  const int64_t rows = job.images * job.vertical.output;
  constexpr double kOperationsPerByte = 1.0 / 16;  // nominal: pooling waits on memory, not on arithmetic
  const double bytes = static_cast<double>(rows * job.horizontal.output * job.channels) * sizeof(T) *
                       static_cast<double>(job.vertical.taps * job.horizontal.taps);
  context.threads.worth(bytes * kOperationsPerByte).split(rows, [&](Range range) {
    PoolJob<T> part = job;
    part.rows = range;
    kernel(part);
  });
}

// In planes or, if job.channels is above 1, channels-last.
template <class T>
void max_pool(const Context& context, const PoolJob<T>& job) {
  const auto run = [&](const PoolKernels<T>& kernels) {
    // The planar kernel visits every tap of a row, so it is spared windows that are mostly padding.
    const bool by_pixel = job.channels > 1 || job.horizontal.taps > 2 * job.horizontal.input;
    pool_rows(context, job, by_pixel ? kernels.max_pixels : kernels.max_planes);
  };
  if constexpr (std::is_same_v<T, int8_t>) {
    run(context.target->common->pool_int8);
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    run(context.target->common->pool_uint8);
  } else {
    run(context.floats<T>().pool);
  }
}

// Channels-last.
template <class T>
void average_pool(const Context& context, const PoolJob<T>& job, const Averaging& averaging) {
  pool_rows(context, job, [&](const PoolJob<T>& part) {
    if constexpr (std::is_same_v<T, float>) {
      context.target->common->average_floats(part, averaging);
    } else {
      context.target->common->average_bytes(part, averaging);
    }
  });
}

}  // namespace torch_ext
