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
      const Floats kept = times_sigmoid<kFast>(read(access, job.cell + c), gate(1));
      const Floats cell = times_sigmoid<kFast>(tanh<kFast>(gate(2)), gate(0)) + kept;
      access.write(job.cell + c, cell);
      hidden = times_sigmoid<kFast>(tanh<kFast>(cell), gate(3));
    } else {
      const Floats fresh =
          tanh<kFast>(times_sigmoid<kFast>(part(job.from_state, 2), gate(0)) + part(job.from_input, 2));
      hidden = times_sigmoid<kFast>(read(access, job.hidden + c) - fresh, gate(1)) + fresh;
    }
    access.write(job.hidden + c, hidden);
    access.write(job.output + c, hidden);
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
