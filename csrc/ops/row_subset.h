#pragma once

#include "base/memory.h"
#include "kernels/jobs.h"

namespace torch_ext {

// Some rows of a job.
class RowSubset {
 public:
  explicit RowSubset(int64_t most) : most_(most), memory_(3 * most) {}

  void add(int64_t row) { memory_[count_++] = row; }
  int64_t count() const { return count_; }

  // The result lasts until the next call.
  GemmJob<Float32> of(GemmJob<Float32> job) const {
    if (count_ == job.rows) return job;
    for (int64_t row = 0; row < count_; ++row) {
      memory_[most_ + row] = job.input_rows[memory_[row]];
      if (job.epilogue != nullptr) memory_[2 * most_ + row] = job.output_rows[memory_[row]];
    }
    job.input_rows = &memory_[most_];
    job.output_rows = &memory_[2 * most_];
    job.rows = count_;
    return job;
  }

 private:
  const int64_t most_;
  const Scratch<int64_t> memory_;  // their indices, and then their inputs and outputs
  int64_t count_ = 0;
};

}  // namespace torch_ext
