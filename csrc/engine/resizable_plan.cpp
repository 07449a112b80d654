#include "engine/resizable_plan.h"

#include <utility>

#include "engine/schedule.h"

namespace torch_ext::engine {
namespace {

bool use_the_same_buffers(const Stage& a, const Stage& b) {
  return std::ranges::equal(a.inputs, b.inputs, {}, &Address::buffer, &Address::buffer) &&
         a.residual.buffer == b.residual.buffer && a.gate.buffer == b.gate.buffer && a.output.buffer == b.output.buffer;
}

}  // namespace

ResizablePlan::ResizablePlan(const Context& context, const Program& program, const Call& call, Constants constants)
    : program_(program),
      constants_(std::move(constants)),
      shapes_(program, signature_of(call, constants_.tensors)),
      planner_(context, program, shapes_, constants_),
      inputs_(call.inputs) {
  schedule(planner_.run(call));
  places_.resize(plan().stages.size());
  for (int64_t place = 0; place < std::ssize(places_); ++place) places_[plan().stages[place].serial] = place;
}

bool ResizablePlan::resize(const Call& call, Constants constants) {
  constants_ = std::move(constants);
  if (!mark_resized(call)) return false;
  mark_moved();
  if (!forget_results()) return false;
  for (Value value = 0; value < std::ssize(stale_); ++value) {
    if (stale_[value] != 0 && !prepare_again(*program_.values[value].producer)) return false;
  }
  for (size_t index = 0; index < program_.outputs.size(); ++index) {
    if (moved_[program_.outputs[index].value] != 0 &&
        !replace_stages(planner_.output_copies_[index], [&] { planner_.copy_to_output(index); })) {
      return false;
    }
  }
  const auto is_outgrown = [](const Plan::Temporary& each) { return each.bytes > each.room; };
  if (std::ranges::any_of(plan().temporaries, is_outgrown)) {
    for (Plan::Temporary& each : planner_.plan_.temporaries) {
      if (is_outgrown(each)) each.room = each.bytes + each.bytes / 2;
    }
    lay_out_arena(planner_.plan_);
  }
  return true;
}

// The values whose sizes change, and the inputs and outputs that lie otherwise.
bool ResizablePlan::mark_resized(const Call& call) {
  if (call.inputs.size() != inputs_.size() || std::ssize(call.sizes) != program_.sizes) return false;
  moved_.assign(program_.values.size(), 0);
  stale_.assign(program_.values.size(), 0);
  moved_buffers_.assign(plan().first_temporary() + plan().temporaries.size(), 0);
  for (const Value value : shapes_.resize(signature_of(call, {}))) {
    moved_[value] = 1;
    const Program::Source& source = program_.values[value];
    for (const Operator* node : source.size_readers) stale_[node->result] = 1;
    if (source.origin == Origin::size) continue;
    Tensor& tensor = planner_.values_[value].tensor;
    if (tensor.elements() == 0 || tensor.dtype != shapes_[value].dtype || tensor.rank() != shapes_[value].rank())
      return false;
    std::ranges::transform(shapes_[value].sizes, tensor.sizes.begin(), &Size::number);
    if (tensor.elements() == 0 || tensor.address.buffer == kNoBuffer) return false;
    moved_buffers_[tensor.address.buffer] = 1;
  }
  const std::vector<Plan::Output> outputs = std::exchange(planner_.plan_.outputs, {});
  for (const Value value : program_.input_values) {
    const int64_t index = program_.values[value].index;
    moved_[value] |= call.inputs[index].strides != inputs_[index].strides ? 1 : 0;
    planner_.describe_input(value, call);
  }
  inputs_ = call.inputs;
  planner_.describe_outputs(call);
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Plan::Output& output = plan().outputs[index];
    if (output.shared_input != outputs[index].shared_input) return false;
    if (output.sizes != outputs[index].sizes || output.strides != outputs[index].strides)
      moved_[program_.outputs[index].value] = moved_buffers_[output.address.buffer] = 1;
  }
  return true;
}

// A value also moves if it lies inside one that does, or if it is a view that must be taken again.
void ResizablePlan::mark_moved() {
  for (Value value = 0; value < std::ssize(moved_); ++value) {
    const Planner::State& state = planner_.values_[value];
    const int64_t buffer = state.tensor.address.buffer;
    const bool is_view = stale_[value] != 0 && state.additions.stages.size() == 0;
    if (moved_[value] == 0 && !is_view && (buffer == kNoBuffer || moved_buffers_[buffer] == 0)) continue;
    moved_[value] = 1;
    const Program::Source& source = program_.values[value];
    if (source.producer != nullptr) stale_[source.producer->result] = 1;
    for (const Operator* reader : source.readers) stale_[reader->result] = 1;
  }
}

bool ResizablePlan::forget_results() {
  std::ranges::fill(moved_buffers_, 0);  // from here on, it marks the temporaries of stale operators
  for (Value value = 0; value < std::ssize(stale_); ++value) {
    if (stale_[value] == 0) continue;
    const Operator& node = *program_.values[value].producer;
    const auto was_fused = [&](Value each) { return planner_.values_[each].has_waited; };
    if (was_fused(value) || std::ranges::any_of(node.operands, was_fused)) return false;
    const Range own = planner_.values_[value].additions.temporaries;
    std::fill_n(moved_buffers_.begin() + plan().first_temporary() + own.begin, own.size(), 1);
    for (Value result = value; result < value + node.results(); ++result) {
      if (moved_[result] != 0) planner_.describe_result(result);
    }
  }
  // A copy that a stale operator has made goes with it, so no other operator may rely on that copy.
  bool is_shared = false;
  const auto is_stale = [&](Value value, const Address& address) {
    if (address.buffer == kNoBuffer || moved_buffers_[address.buffer] == 0) return false;
    const auto stays = [&](const Operator* reader) { return stale_[reader->result] == 0; };
    is_shared |= std::ranges::any_of(program_.values[value].readers, stays);
    return true;
  };
  std::erase_if(planner_.copies_, [&](const auto& each) { return is_stale(each.first, each.second.address); });
  std::erase_if(planner_.derived_, [&](const auto& each) { return is_stale(std::get<0>(each.first), each.second); });
  return !is_shared;
}

// A result that has not moved must come out as it was, since its readers are kept.
bool ResizablePlan::prepare_again(const Operator& node) {
  PerDimension<std::pair<Value, Tensor>> kept;
  for (Value result = node.result; result < node.result + node.results(); ++result) {
    if (moved_[result] != 0) continue;
    kept.push_back({result, planner_[result]});
    planner_.values_[result].tensor.address = {};
  }
  return replace_stages(planner_.values_[node.result].additions, [&] { planner_.make(node); }) &&
         std::ranges::all_of(kept, [&](const auto& each) {
           const Tensor& now = planner_[each.first];
           return now.address == each.second.address && now.has_strides(each.second.strides);
         });
}

template <class Work>
bool ResizablePlan::replace_stages(const Planner::Additions& earlier, Work work) {
  Plan& plan = planner_.plan_;
  planner_.spare_temporaries_ = earlier.temporaries;
  const Planner::Additions added = planner_.additions_of(work);
  if (added.temporaries.size() > 0 || added.stages.size() != earlier.stages.size()) return false;
  for (int64_t i = 0; i < added.stages.size(); ++i) {
    Stage& stage = plan.stages[added.stages.begin + i];
    Stage& old = plan.stages[places_[earlier.stages.begin + i]];
    if (!use_the_same_buffers(stage, old)) return false;
    stage.waits_for = old.waits_for;
    plan.threads = larger(plan.threads, stage.layer->threads);
    old = std::move(stage);
  }
  plan.stages.resize(added.stages.begin);
  return true;
}

}  // namespace torch_ext::engine
