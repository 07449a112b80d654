// A plan that follows its inputs from one size to the next, for a step of a decoder, whose cache is longer in each
// call.
#pragma once

#include "engine/planner.h"

namespace torch_ext::engine {

class ResizablePlan {
 public:
  // The arguments are those of make_plan.
  ResizablePlan(const Context& context, const Program& program, const Call& call, Constants constants);
  ResizablePlan(const ResizablePlan&) = delete;
  ResizablePlan& operator=(const ResizablePlan&) = delete;

  const Plan& plan() const { return planner_.plan_; }

  // Prepares again only the operators that the call's sizes reach. It gives false unless each of them then adds the
  // same stages on the same buffers, which keeps the schedule right. After that, or an exception, the plan is spoilt.
  bool resize(const Call& call, Constants constants);

 private:
  // By value. An operator is filed under its first result.
  using Marks = std::vector<uint8_t>;

  bool mark_resized(const Call& call);
  void mark_moved();
  bool forget_results();
  bool prepare_again(const Operator& node);
  template <class Work>
  bool replace_stages(const Planner::Additions& earlier, Work work);

  const Program& program_;
  Constants constants_;
  Shapes shapes_;
  Planner planner_;
  std::vector<Tensor> inputs_;
  Numbers places_;  // of the stages in the schedule, by their serials

  Marks moved_;  // it may get other sizes, strides or offsets
  Marks stale_;  // it must be prepared again
  Marks moved_buffers_;
};

}  // namespace torch_ext::engine
