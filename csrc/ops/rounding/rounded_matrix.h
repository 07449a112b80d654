#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "ops/rounding/rounding.h"

namespace torch_ext {

// The right side of a product that is new in each call, as attention's keys and values are.
class RoundedMatrix {
 public:
  enum class Left : uint8_t { queries, probabilities };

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
    shares_ = steps_ = {};
    for (int64_t k = 0; k < depth; ++k) shares_.add(balance_[k]);
    finish_balance(balance_.data(), depth);
    for (int64_t panel = 0; panel < panels.count(); ++panel) {
      round_panel(context_, sections_, floats(panel), panels.width(panel), balance_.data(), weights_of(panels, panel));
      note_steps(panels, panel);
    }
  }

  // True if no row and no column dwarfs another. Otherwise a product that leaves out the large rows, as a mask does,
  // would keep their rounding error.
  bool is_even() const { return shares_.is_within(kWidestShares) && steps_.is_within(kWidestSteps); }

  // Does the job for each panel that starts before job.columns. Where the depth is one section, its one run may be
  // shorter than that. False, with nothing done, if it takes float32.
  bool multiply(const Panels& panels, GemmJob<Float32> job, Left left) const {
    // The columns' terms in paired products are those of the whole depth.
    const RoundedRows rows(context_, Sections(job.run_length),
                           job.run_length == sections_.run_length() ? job.columns : 0, job.rows);
    if (!rows.fill({0, job.rows}, 0, job.input, job.input_rows, balance_.data(), left == Left::probabilities))
      return false;
    if (left == Left::queries && rows.largest_step() * steps_.largest * kErrorPerStep > kLargestScoreError)
      return false;
    const int64_t end = job.columns;
    for (int64_t panel = 0; panel < panels.count() && panels.columns(panel).begin < end; ++panel) {
      job.weight_stride = panels.width(panel);
      job.columns = panels.columns(panel).size();
      rows.multiply(rows.job(job, weights_of(panels, panel)));
      job.sums += job.columns;
    }
    return true;
  }

 private:
  static constexpr float kWidestShares = 16, kWidestSteps = 8;  // the error grows by these ratios at most
  static constexpr float kErrorPerStep = 21'100;      // the standard deviation of a sum's error, for two steps of 1
  static constexpr float kLargestScoreError = 1e-3F;  // a softmax makes it the relative error of a probability

  // Of some magnitudes, leaving out zeros.
  struct Spread {
    float least = INFINITY, largest = 0;

    void add(float value) {
      least = value > FLT_MIN ? std::min(least, value) : least;
      largest = std::max(largest, value);
    }
    bool is_within(float ratio) const { return largest <= least * ratio; }
  };

  void note_steps(const Panels& panels, int64_t panel) {
    for (int64_t section = 0; section < sections_.count(); ++section) {
      const int16_t* steps = weights_of(panels, panel) + section * sections_.packed_length() * panels.width(panel);
      for (int64_t column = 0; column < panels.columns(panel).size(); ++column) {
        float step = 0;
        std::memcpy(&step, steps + column * Rounded::kUnit, sizeof(step));
        steps_.add(step);
      }
    }
  }

  int16_t* weights_of(const Panels& panels, int64_t panel) const {
    return &weights_[panels.columns(panel).begin * sections_.packed_depth()];
  }

  const Context& context_;
  Sections sections_;
  Spread shares_, steps_;  // of the rows, and of the columns
  const Scratch<float> balance_;
  const Scratch<int16_t> weights_;
};

}  // namespace torch_ext
