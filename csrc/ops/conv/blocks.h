// Cuts a convolution's outputs into cache-sized tasks, and deals them out to threads. No sum depends
// on how they are cut, so this may depend on the thread count.
#pragma once

#include <array>

#include "base/arithmetic.h"
#include "base/shape.h"

namespace torch_ext {

using Box = std::array<Range, kAxes>;

inline Extents extents_of(const Box& box) { return {box[0].size(), box[1].size(), box[2].size(), box[3].size()}; }
inline Box box_of(const Extents& extents) {
  return {{{0, extents[0]}, {0, extents[1]}, {0, extents[2]}, {0, extents[3]}}};
}
inline Extents corner_of(const Box& box) { return {box[0].begin, box[1].begin, box[2].begin, box[3].begin}; }

struct BlockRequest {
  Extents extents{};           // in pixels, or tiles
  int64_t size = 1;            // the most that one box should hold
  int64_t rows = 1;            // the height that makes a box's halo affordable
  int64_t planes = 1;          // and the depth
  int64_t columns = 1;         // the pieces of output channels that can run apart
  int64_t slices = 1;          // the fewest slices to cut those into
  bool heavy_weights = false;  // threads had better share the input than the weights
  int64_t wanted_tasks = 1;    // slices are halved up to this many, so that a fast thread can help a slow one
  int64_t column_step = 1;     // those halves hold a multiple of this many columns
};

// A task is one box of pixels and one slice of columns.
class Blocks {
 public:
  Blocks() = default;
  Blocks(const BlockRequest& request, int64_t threads);

  int64_t boxes() const { return volume(parts_); }
  int64_t tasks() const { return boxes() * slices_ * pieces_; }
  Box box(int64_t task) const;
  Range slice(int64_t task) const {
    return even_part(columns_, slices_ * pieces_, task / pieces_ / boxes() * pieces_ + task % pieces_);
  }

 private:
  double imbalance(int64_t threads) const;

  Extents extents_{};
  Extents parts_{};
  int64_t columns_ = 1;
  int64_t slices_ = 1;
  int64_t pieces_ = 1;  // of a slice; they follow each other, so a box stays with one thread
};

}  // namespace torch_ext
