// The matrix product on matrix registers. It takes the jobs and the packed weights of gemm.h, at any depth.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/row_jobs.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <class F>
class MatrixGemm {
  using Sum = typename F::Sum;
  using Bytes = Vec<uint8_t>;

 public:
  [[gnu::flatten]] static void run(const GemmJob<F>& job) {
    const MatrixUnit unit;
    MatrixGemm gemm(job);
    for (int64_t first = 0; first < job.rows; first += kBlockRows)
      gemm.multiply_block({first, smaller(job.rows, first + kBlockRows)});
  }

 private:
  // A step multiplies one vector of each row. Two registers of rows and two of weights leave four for sums.
  static constexpr int kBlockRows = 2 * kMatrixRows;
  static constexpr int kChunkSteps = 12;  // of a block's rows, which stay in L1 for the panel's other half
  static constexpr int kWidth = kPanelVectors * kLanes<Sum>;
  static constexpr int64_t kInputBytes = sizeof(typename F::KernelInput);

  // Where 16 rows lie: step s of row r is at first + r * stride + steps[s].
  struct Rows {
    const char* first;
    int64_t stride;
    const int64_t* steps;
  };

  explicit MatrixGemm(const GemmJob<F>& job)
      : job_(job),
        run_bytes_(job.run_length * kInputBytes),
        depth_bytes_(job.run_count * run_bytes_),
        weight_stride_(job.weight_stride * int64_t{sizeof(typename F::Weight)}),
        vectors_(ceil_div(job.columns, kLanes<Sum>)),
        upcoming_(bits_as<uintptr_t>(job.upcoming)),
        fetched_lines_(job.upcoming == nullptr ? 0 : ceil_div(2 * kMatrixRows, ceil_div(job.rows, kBlockRows))) {
    for (int step = 0; step < kChunkSteps; ++step) gathered_steps_[step] = int64_t{step} * kVectorBytes;
    // A register loads 16 units of depth, so a partial last step reads a copy of its weights.
    const int64_t units = depth_bytes_ % kVectorBytes / int64_t{sizeof(Sum)};
    for (int64_t unit = 0; units > 0 && unit < kMatrixRows; ++unit) {
      for (int64_t v = 0; v < vectors_; ++v) {
        const int64_t at = unit * weight_stride_ + v * kVectorBytes;
        store(last_weights_ + at, unit < units ? load<Bytes>(weights_of(depth_bytes_ / kVectorBytes) + at) : Bytes{});
      }
    }
  }

  const char* weights_of(int64_t step) const {
    return reinterpret_cast<const char*>(job_.weights) + step * kMatrixRows * weight_stride_;
  }
  const char* row(int64_t index) const { return reinterpret_cast<const char*>(job_.input + job_.input_rows[index]); }

  bool lie_evenly(Range rows) const {
    if (rows.size() < kMatrixRows || run_bytes_ % kVectorBytes != 0) return false;
    const int64_t* const offsets = job_.input_rows + rows.begin;
    int64_t differences = 0;
    for (int r = 2; r < kMatrixRows; ++r) differences |= (offsets[r] - offsets[r - 1]) ^ (offsets[1] - offsets[0]);
    return differences == 0;
  }

  // Copies some steps of rows whose runs are uneven or short, or that lie at uneven distances.
  Rows gather(Range rows, Range steps, char* to) const {
    constexpr int64_t kStride = int64_t{kChunkSteps} * kVectorBytes;
    const int64_t begin = steps.begin * kVectorBytes;
    const int64_t end = smaller(depth_bytes_, steps.end * kVectorBytes);
    for (int r = 0; end % kVectorBytes != 0 && r < kMatrixRows; ++r)
      store(to + r * kStride + (steps.size() - 1) * kVectorBytes, Bytes{});
    const char* from[kMatrixRows];
    unroll<kMatrixRows>([&](int r) { from[r] = row(smaller(rows.begin + r, rows.end - 1)); });
    for (int64_t at = begin, run = begin / run_bytes_; at < end;) {
      const int64_t count = smaller(kVectorBytes, smaller(end, (run + 1) * run_bytes_) - at);
      const int64_t offset = job_.runs[run] * kInputBytes + at - run * run_bytes_;
      const auto copy = [&](auto access) {
        for (int r = 0; r < kMatrixRows; ++r)
          access.write(to + r * kStride + at - begin, access.template read<Bytes>(from[r] + offset));
      };
      count == kVectorBytes ? copy(WholeVector{}) : copy(PartialVector{count});
      at += count;
      run += at == (run + 1) * run_bytes_ ? 1 : 0;
    }
    return {to, kStride, gathered_steps_};
  }

  void list_steps(Range steps) {
    int64_t run = steps.begin * kVectorBytes / run_bytes_;
    int64_t at = steps.begin * kVectorBytes - run * run_bytes_;
    for (int64_t step = 0; step < steps.size(); ++step, at += kVectorBytes) {
      if (at == run_bytes_) at = 0, ++run;
      steps_[step] = job_.runs[run] * kInputBytes + at;
    }
  }

  // Registers 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights.
  template <int Down, int Across>
  void multiply_chunk(const Rows (&rows)[2], Range steps, int64_t vector, Sum* sums, int64_t stride) {
    const auto each_sum = [&](auto visit) {
      each_constant<Down * Across>(
          [&](auto i) { visit(i, sums + i / Across * kMatrixRows * stride + (vector + i % Across) * kLanes<Sum>); });
    };
    const int64_t stride_bytes = stride * int64_t{sizeof(Sum)};
    each_sum([&]<class I>(I, Sum* at) {
      steps.begin == 0 && !job_.add_sums ? clear_matrix<I::value>() : load_matrix<I::value>(at, stride_bytes);
    });
    const int64_t whole_steps = depth_bytes_ / kVectorBytes;
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      const char* const weights = (step < whole_steps ? weights_of(step) : last_weights_) + vector * kVectorBytes;
      each_constant<Down * Across>([&]<class I>(I) {
        constexpr int kRow = I::value / Across;
        constexpr int kColumn = I::value % Across;
        if constexpr (kColumn == 0)
          load_matrix<4 + kRow>(rows[kRow].first + rows[kRow].steps[step - steps.begin], rows[kRow].stride);
        if constexpr (kRow == 0) load_matrix<6 + kColumn, Fetch::far>(weights + kColumn * kVectorBytes, weight_stride_);
        multiply_matrices<Sum, I::value, 4 + kRow, 6 + kColumn>();
      });
      for (int64_t line = 0; line < fetched_lines_; ++line, upcoming_ += 64)
        prefetch<Fetch::far>(bits_as<const void*>(upcoming_));
    }
    each_sum([&]<class I>(I, Sum* at) { store_matrix<I::value>(at, stride_bytes); });
  }

  void multiply_block(Range block) {
    if (job_.cold_output)
      prefetch_place(*job_.epilogue, {job_.output_rows + block.begin, block.size(), job_.channel, job_.columns});
    const bool is_final = job_.epilogue == nullptr && block.size() % kMatrixRows == 0;
    Sum* const sums = is_final ? job_.sums + block.begin * job_.sums_stride : sums_;
    const auto each_sum = [&](auto visit) {
      for (int64_t r = 0; !is_final && r < block.size(); ++r) {
        for (int64_t c = 0; c < job_.columns; c += kLanes<Sum>)
          visit(sums + r * kWidth + c, job_.sums + (block.begin + r) * job_.sums_stride + c);
      }
    };
    if (job_.add_sums) each_sum([](Sum* own, const Sum* given) { store(own, load<Bytes>(given)); });
    const int64_t down = ceil_div(block.size(), kMatrixRows);
    const Range halves[2] = {{block.begin, smaller(block.end, block.begin + kMatrixRows)},
                             {block.begin + kMatrixRows, block.end}};
    const bool is_even[2] = {lie_evenly(halves[0]), lie_evenly(halves[1])};
    const int64_t step_count = ceil_div(depth_bytes_, kVectorBytes);
    const int64_t chunk = ceil_div(step_count, ceil_div(step_count, kChunkSteps));
    for (int64_t first = 0; first < step_count; first += chunk) {
      const Range steps{first, smaller(step_count, first + chunk)};
      if (is_even[0] || is_even[1]) list_steps(steps);
      Rows rows[2]{};
      for (int64_t i = 0; i < down; ++i) {
        const int64_t top = halves[i].begin;
        rows[i] = is_even[i] ? Rows{row(top), row(top + 1) - row(top), steps_} : gather(halves[i], steps, gathered_[i]);
      }
      for (int64_t vector = 0; vector < vectors_; vector += 2) {
        with_constant<2>(down, [&]<class Down>(Down) {
          with_constant<2>(vectors_ - vector, [&]<class Across>(Across) {
            multiply_chunk<Down::value, Across::value>(rows, steps, vector, sums, is_final ? job_.sums_stride : kWidth);
          });
        });
      }
    }
    if (job_.epilogue != nullptr) {
      const int64_t* const output_rows = job_.output_rows + block.begin;
      return finish_rows(RowsJob<Sum>{sums, kWidth, block.size(), job_.columns, output_rows, 0, job_.channel},
                         *job_.epilogue);
    }
    each_sum([](const Sum* own, Sum* given) { store(given, load<Bytes>(own)); });
  }

  const GemmJob<F> job_;
  const int64_t run_bytes_, depth_bytes_, weight_stride_, vectors_;
  uintptr_t upcoming_;
  const int64_t fetched_lines_;  // of those weights, in each step
  int64_t steps_[kChunkSteps], gathered_steps_[kChunkSteps];
  alignas(kVectorBytes) Sum sums_[kBlockRows * kWidth];
  alignas(kVectorBytes) char gathered_[2][kMatrixRows * kChunkSteps * kVectorBytes];
  alignas(kVectorBytes) char last_weights_[kMatrixRows * kPanelVectors * kVectorBytes];
};

[[gnu::flatten]] inline void round_to_bfloat16(const Bfloat16Job& shared) {
  constexpr int64_t kHalf = kLanes<float>;
  const Bfloat16Job job = shared;
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* const input = job.input + row * job.input_stride;
    uint16_t* const output = job.output + row * job.output_stride;
    int64_t c = 0;
    for (; c + 2 * kHalf <= job.columns; c += 2 * kHalf)
      store(output + c, to_bfloat16(load<Floats>(input + c), load<Floats>(input + c + kHalf)));
    for (; c < job.columns; c += kHalf) {
      const int64_t count = smaller(kHalf, job.columns - c);
      store_first(output + c, to_bfloat16(load_first<Floats>(input + c, count), Floats{}), count);
    }
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
