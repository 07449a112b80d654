#include "ops/elementwise/broadcast.h"

#include <algorithm>

namespace torch_ext {
namespace {

constexpr int64_t kLongestRow = 4096;  // longer ones are cut, so that threads can share them
constexpr double kOperationsPerElement = 0.6;

// As few axes as will do, the innermost first. That one is adjacent in the output, and there is a second.
std::vector<BroadcastAxis> merged(std::vector<BroadcastAxis> axes) {
  std::erase_if(axes, [](const BroadcastAxis& axis) { return axis.size == 1; });
  std::ranges::sort(axes, {}, &BroadcastAxis::output);
  std::vector<BroadcastAxis> result;
  if (axes.empty() || axes[0].output != 1) result.push_back({1, 0, 0, 1});
  for (const BroadcastAxis& axis : axes) {
    const auto continues = [&](int64_t BroadcastAxis::* stride) {
      return axis.*stride == result.back().*stride * result.back().size;
    };
    if (!result.empty() && continues(&BroadcastAxis::left) && continues(&BroadcastAxis::right) &&
        continues(&BroadcastAxis::output)) {
      result.back().size *= axis.size;
    } else {
      result.push_back(axis);
    }
  }
  if (result.size() == 1) result.emplace_back();
  return result;
}

}  // namespace

Prepared prepare_broadcast(const Context& context, std::vector<BroadcastAxis> axes, const ArithmeticJob& job) {
  axes = merged(std::move(axes));
  const int64_t pieces = ceil_div(axes[0].size, kLongestRow);
  int64_t rows = 1;
  for (size_t i = 1; i < axes.size(); ++i) rows *= axes[i].size;
  const auto run = [axes, pieces, job, kernel = context.rows().arithmetic](Range items, const Buffers& buffers) {
    for (int64_t item = items.begin; item < items.end;) {
      const int64_t column = item % pieces * kLongestRow;
      BroadcastAxis first{1, column * axes[0].left, column * axes[0].right, column};
      int64_t index = item / pieces;
      for (size_t i = 1; i < axes.size(); index /= axes[i++].size) {
        const int64_t at = index % axes[i].size;
        first = {1, first.left + at * axes[i].left, first.right + at * axes[i].right,
                 first.output + at * axes[i].output};
      }
      ArithmeticJob part = job;
      part.left = {static_cast<const float*>(buffers.inputs[0]) + first.left, axes[1].left, axes[0].left,
                   job.left.activation};
      part.right = {static_cast<const float*>(buffers.inputs[1]) + first.right, axes[1].right, axes[0].right,
                    job.right.activation};
      part.output = static_cast<float*>(buffers.output) + first.output;
      part.output_stride = axes[1].output;
      part.rows = pieces > 1 ? 1 : smaller(items.end - item, axes[1].size - item % axes[1].size);
      part.columns = smaller(kLongestRow, axes[0].size - column);
      kernel(part);
      item += part.rows;
    }
  };
  return split_layer(context, "broadcast", rows * pieces,
                     static_cast<double>(rows * axes[0].size) * kOperationsPerElement, run);
}

}  // namespace torch_ext
