// The gates of an LSTM or a GRU.
#pragma once

#include "kernels/access.h"
#include "kernels/row_jobs.h"
#include "simd/math.h"

namespace torch_ext::TORCH_EXT_TARGET {

[[gnu::flatten]] inline void recurrent_cell(const CellJob& shared) {
  constexpr Rounding kFast = Rounding::fastest;
  const CellJob job = shared;
  along(job.size, [&](auto access, int64_t c) {
    const auto part = [&](const float* gates, int index) { return read(access, gates + index * job.size + c); };
    const auto gate = [&](int index) { return part(job.from_input, index) + part(job.from_state, index); };
    Floats hidden;
    if (job.cell != nullptr) {
      const Floats kept = sigmoid_gate<kFast>(gate(1)) * read(access, job.cell + c);
      const Floats cell = fma(sigmoid_gate<kFast>(gate(0)), tanh<kFast>(gate(2)), kept);
      access.write(job.cell + c, cell);
      hidden = sigmoid_gate<kFast>(gate(3)) * tanh<kFast>(cell);
    } else {
      const Floats fresh =
          tanh<kFast>(fma(sigmoid_gate<kFast>(gate(0)), part(job.from_state, 2), part(job.from_input, 2)));
      hidden = fma(read(access, job.hidden + c) - fresh, sigmoid_gate<kFast>(gate(1)), fresh);
    }
    access.write(job.hidden + c, hidden);
    access.write(job.output + c, hidden);
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
