// Products of floats on the 16-bit tile. docs/int16.md explains the method.
#pragma once

#include "base/memory.h"
#include "ops/panels.h"

namespace torch_ext {

inline constexpr int64_t kLongestSection = 320;  // the error grows with the root of the length
static_assert(kLongestSection <= 512, "kernels/rounding.h leaves room for no more rounding");

// Cuts a run of floats into sections of equal length, each of which gets steps of its own.
class Sections {
 public:
  explicit Sections(int64_t run_length);

  int64_t run_length() const { return run_length_; }
  int64_t count() const { return count_; }
  int64_t length() const { return length_; }  // the last one is padded to it
  Range part(int64_t index) const { return {index * length_, smaller(run_length_, (index + 1) * length_)}; }
  int64_t packed_length() const { return length_ + int64_t{Rounded::kLeadingUnits} * Rounded::kUnit; }
  int64_t dense_length() const;  // of a row's section in a tensor, with what leads it
  int64_t packed_depth() const { return count_ * packed_length(); }  // int16 for each column

 private:
  int64_t run_length_, count_, length_;
};

// A balance holds a factor for each element of a run, and then their inverses. Rows are multiplied by the first and
// weights by the second, so that an input takes as much of a row's 16 bits as it counts in the result.
// This makes one from the `weigh_rows` kernel's shares, in place.
void finish_balance(float* balance, int64_t run_length);

// Writes one run of a panel: Sections::packed_depth for each column.
void round_panel(const Context& context, const Sections& sections, const float* weights, int64_t width,
                 const float* balance, int16_t* to);

// The left side of a product.
class RoundedRows {
 public:
  // `columns` says how many it will meet, which must pay for preparing paired products. Those change no bit.
  RoundedRows(const Context& context, const Sections& sections, int64_t columns, int64_t rows, int64_t runs = 1);

  // In a tensor, where each row's sections follow each other.
  RoundedRows(const Context& context, const Sections& sections, int64_t columns, int64_t rows, std::byte* tensor);

  // `offsets` has one for each of `rows`. False if one of them is spoiled.
  bool fill(Range rows, int64_t run, const float* input, const int64_t* offsets, const float* balance,
            bool are_probabilities = false) const;

  // It is huge, tiny, not finite or mostly an offset, and so its results are NaN.
  bool is_spoiled(int64_t row) const;

  float largest_step() const;

  int64_t row_stride() const { return row_stride_; }
  int64_t section_stride() const { return section_stride_; }

  // The product of all rows with a panel, which goes where that of `like` would.
  GemmJob<Rounded> job(const GemmJob<Float32>& like, const int16_t* weights) const;

  // For a job that `job` has made.
  void multiply(const GemmJob<Rounded>& job) const;

 private:
  void list_offsets() const;
  float step(int64_t row, int64_t section) const;

  const Context& context_;
  const Sections sections_;
  const bool paired_;
  const int64_t rows_, section_count_, row_stride_, section_stride_;
  const Scratch<int16_t> memory_;
  int16_t* const first_;            // the first row's first section
  const Scratch<int64_t> offsets_;  // of the rows, and then of the sections
};

}  // namespace torch_ext
