// The units of a box's rows that may saturate a product of SaturatingQuads. They are found once, for all panels.
#pragma once

#include "base/memory.h"
#include "ops/context.h"

namespace torch_ext {

class LargeQuads {
  using Job = GemmJob<SaturatingQuads>;

 public:
  LargeQuads(const Context& context, const Job& rows)
      : kernels_(context.target->integer->saturating),
        found_(rows.rows * rows.run_count * (rows.run_length / SaturatingQuads::kUnit) + 1),
        count_(kernels_.find_large_quads(rows, found_.data())) {}

  // Starts the sums of a job on those rows so that it comes out exact.
  void compensate(Job& job) const {
    job.add_sums = count_ > 0;
    if (job.add_sums) kernels_.start_with_losses(job, found_.data(), count_);
  }

 private:
  const SaturatingKernels& kernels_;
  const Scratch<LargeQuad> found_;
  const int64_t count_;
};

}  // namespace torch_ext
