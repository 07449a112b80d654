#include "ops/conv/blocks.h"

#include <algorithm>

namespace torch_ext {
namespace {

// With this many tasks for each thread, one more or less does not matter.
constexpr int64_t kPlentyOfTasks = 16;
// What repeating the input's or the weights' reading in each further thread is taken to cost.
constexpr double kSharingPenalty = 0.08;

}  // namespace

Blocks::Blocks(const BlockRequest& request, int64_t threads)
    : extents_(request.extents), parts_(extents_), columns_(request.columns), slices_(request.slices) {
  int64_t room = larger(1, request.size);
  for (const int axis : {kWidth, kHeight, kDepth, kBatch}) {
    const int64_t reserved = (axis == kWidth ? smaller(request.rows, extents_[kHeight]) : 1) *
                             (axis > kDepth ? smaller(request.planes, extents_[kDepth]) : 1);
    parts_[axis] = ceil_div(extents_[axis], larger(1, room / reserved));
    room /= ceil_div(extents_[axis], parts_[axis]);
  }
  if (threads == 1 || tasks() >= kPlentyOfTasks * threads) return;

  // Cut one axis, the columns or both a little finer, whichever balances the threads best.
  const Blocks natural = *this;
  double best = imbalance(threads);
  const auto consider = [&](const Blocks& candidate, double penalty) {
    const double cost = candidate.imbalance(threads) + penalty;
    if (cost < best) {
      best = cost;
      *this = candidate;
    }
  };
  const bool one_slice_each = slices_ % threads == 0;
  if (request.heavy_weights && !one_slice_each) best += kSharingPenalty;
  for (int64_t slices = 1; slices <= threads; ++slices) {
    if (threads % slices != 0) continue;
    const int64_t parts = threads / slices;
    const double penalty = kSharingPenalty * static_cast<double>((request.heavy_weights ? parts : slices) - 1);
    Blocks sliced = natural;
    sliced.slices_ = smaller(columns_, round_up(natural.slices_, slices));
    if (parts == 1) consider(sliced, penalty);
    for (int axis = kBatch; parts > 1 && axis < kAxes; ++axis) {
      Blocks finer = sliced;
      finer.parts_[axis] = smaller(extents_[axis], round_up(natural.parts_[axis], parts));
      consider(finer, penalty + 0.01 * (axis + 1));
    }
  }
  const int64_t wanted = smaller(request.wanted_tasks, kPlentyOfTasks * threads);
  while (2 * tasks() <= wanted && columns_ % (2 * slices_ * pieces_ * request.column_step) == 0) pieces_ *= 2;
}

Box Blocks::box(int64_t task) const {
  Box box;
  task /= pieces_;
  for (const int axis : {kWidth, kHeight, kDepth, kBatch}) {
    if (parts_[axis] == 1) {
      box[axis] = {0, extents_[axis]};
    } else {
      box[axis] = even_part(extents_[axis], parts_[axis], task % parts_[axis]);
      task /= parts_[axis];
    }
  }
  return box;
}

// The busiest thread's work over an equal share.
double Blocks::imbalance(int64_t threads) const {
  if (tasks() >= kPlentyOfTasks * threads) return 1;
  int64_t busiest = 0;
  for (int64_t thread = 0; thread < threads; ++thread) {
    const Range range = even_part(tasks(), threads, thread);
    int64_t work = 0;
    for (int64_t task = range.begin; task < range.end; ++task)
      work += volume(extents_of(box(task))) * slice(task).size();
    busiest = std::max(busiest, work);
  }
  return static_cast<double>(busiest * threads) / static_cast<double>(volume(extents_) * columns_);
}

}  // namespace torch_ext
