// A tensor that lies between two layers in 16 bits. Its rows are rounded as its one reader would round them itself, so
// that no bit changes.
#pragma once

#include "ops/layer.h"
#include "ops/rounding/rounding.h"

namespace torch_ext {

// Behind the rounded rows is room for the same in floats. Only the spoiled ones are written there.
class RoundedTensor {
 public:
  // `columns` is as for RoundedRows.
  RoundedTensor(const Sections& sections, int64_t rows, int64_t columns)
      : sections_(sections), rows_(rows), columns_(columns) {}

  int64_t rows() const { return rows_; }
  int64_t row_length() const { return sections_.run_length(); }
  int64_t row_bytes() const { return sections_.count() * sections_.dense_length() * int64_t{sizeof(int16_t)}; }
  int64_t bytes() const { return rows_ * (row_bytes() + row_length() * int64_t{sizeof(float)}); }

  RoundedRows rounded(const Context& context, void* data, Range rows) const {
    return {context, sections_, columns_, rows.size(), static_cast<std::byte*>(data) + rows.begin * row_bytes()};
  }
  float* floats(void* data, int64_t row) const {
    return reinterpret_cast<float*>(static_cast<std::byte*>(data) + rows_ * row_bytes()) + row * row_length();
  }

  // Other cores have written most of the rows.
  void prefetch(const void* data, Range rows) const {
    for (int64_t byte = rows.begin * row_bytes(); byte < rows.end * row_bytes(); byte += kCacheLine)
      __builtin_prefetch(static_cast<const std::byte*>(data) + byte, 0, 2);
  }

 private:
  Sections sections_;
  int64_t rows_, columns_;
};

// Makes one from rows of floats. It borrows the balance.
Prepared prepare_rounding(const Context& context, const RoundedTensor& tensor, int64_t input_stride,
                          const float* balance);

}  // namespace torch_ext
