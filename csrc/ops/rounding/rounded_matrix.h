#pragma once

#include <algorithm>

#include "ops/rounding/rounding.h"

namespace torch_ext {

// The right side of a product that is new in each call, as attention's keys and values are.
class RoundedMatrix {
 public:
  RoundedMatrix(const Context& context, int64_t most_depth, int64_t most_columns)
      : context_(context),
        sections_(most_depth),
        balance_(2 * most_depth),
        weights_(sections_.packed_depth() * most_columns) {}

  // From panels of floats that follow each other.
  void fill(const Panels& panels, const float* packed, int64_t depth) {
    sections_ = Sections(depth);
    const auto floats = [&](int64_t panel) { return packed + panels.columns(panel).begin * depth; };
    std::fill_n(balance_.data(), depth, 0.0F);
    for (int64_t panel = 0; panel < panels.count(); ++panel)
      context_.rows().weigh_rows({floats(panel), depth, panels.width(panel)}, balance_.data());
    finish_balance(balance_.data(), depth);
    for (int64_t panel = 0; panel < panels.count(); ++panel)
      round_panel(context_, sections_, floats(panel), panels.width(panel), balance_.data(), weights_of(panels, panel));
  }

  // Does the job for each panel that starts before job.columns. Where the depth is one section, its one run may be
  // shorter than that. False, with nothing done, if it takes float32.
  bool multiply(const Panels& panels, GemmJob<Float32> job, bool tiny_is_zero) const {
    const RoundedRows rows(context_, Sections(job.run_length), job.rows);
    if (!rows.fill({0, job.rows}, 0, job.input, job.input_rows, balance_.data(), tiny_is_zero)) return false;
    const int64_t end = job.columns;
    for (int64_t panel = 0; panel < panels.count() && panels.columns(panel).begin < end; ++panel) {
      job.weight_stride = panels.width(panel);
      job.columns = panels.columns(panel).size();
      context_.target->integer->rounded_gemm(rows.job(job, weights_of(panels, panel)));
      job.sums += job.columns;
    }
    return true;
  }

 private:
  int16_t* weights_of(const Panels& panels, int64_t panel) const {
    return &weights_[panels.columns(panel).begin * sections_.packed_depth()];
  }

  const Context& context_;
  Sections sections_;
  const Scratch<float> balance_;
  const Scratch<int16_t> weights_;
};

}  // namespace torch_ext
