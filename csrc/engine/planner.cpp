#include "engine/planner.h"

#include <utility>

#include "engine/depth_first.h"
#include "engine/rounded_inputs.h"
#include "engine/schedule.h"
#include "ops/elementwise/strided_copy.h"

namespace torch_ext::engine {
namespace {

// Vector operations that pay for one more thread. The threads are awake already, and only the data must move.
constexpr double kWorkPerWaitingThread = 1'500;
constexpr int64_t kLeastCacheBytes = 32 << 10;  // a smaller cache is copied in no time, and so stays contiguous
constexpr int64_t kLeastSpareTokens = 32;

std::vector<Shape> shapes_of(std::span<const Tensor> tensors) {
  std::vector<Shape> shapes;
  shapes.reserve(tensors.size());
  for (const Tensor& tensor : tensors) shapes.push_back({tensor.dtype, {tensor.sizes.begin(), tensor.sizes.end()}});
  return shapes;
}

}  // namespace

Dims Operator::strides(const Planner& planner, Value own) const {
  return planner.strides_in(own, contiguous_order(planner[own].rank()));
}

Planner::Planner(const Context& context, const Program& program, const Shapes& shapes, const Constants& constants)
    : context_(context), program_(program), shapes_(shapes), constants_(constants) {
  context_.threads.work_per_thread = kWorkPerWaitingThread;
  plan_.stages.reserve(program.operators.size() / 2);
  plan_.inputs = program.inputs;
}

Plan& Planner::run(const Call& call) {
  values_.resize(program_.values.size());
  for (Value value = 0; value < std::ssize(values_); ++value) {
    const Origin origin = source(value).origin;
    if (origin == Origin::input) describe_input(value, call);
    if (origin == Origin::constant) values_[value].tensor = constants_.tensors[source(value).index];
    if (origin == Origin::computed) describe_result(value);
  }
  describe_outputs(call);
  for (auto node = program_.operators.rbegin(); node != program_.operators.rend(); ++node) {
    if ((*this)[(*node)->result].elements() > 0) (*node)->invite_operands(*this);
  }
  for (const auto& node : program_.operators) {
    State& state = values_[node->result];
    state.waiting = state.has_waited = state.tensor.elements() > 0 && node->waits_for_reader(*this);
    if (!state.waiting) state.additions = additions_of([&] { make(*node); });
  }
  for (size_t index = 0; index < plan_.outputs.size(); ++index)
    output_copies_.push_back(additions_of([&] { copy_to_output(index); }));
  return plan_;
}

void Planner::describe_input(Value value, const Call& call) {
  values_[value].tensor = call.inputs[source(value).index];
  values_[value].tensor.address = {source(value).index};
}

void Planner::describe_result(Value value) {
  Tensor& tensor = values_[value].tensor = {shapes_[value].dtype, {}, {}, {}};
  for (const Size& size : shapes_[value].sizes) tensor.sizes.push_back(size.number());
  const Operator& node = *source(value).producer;
  tensor.strides = tensor.elements() > 0 ? node.strides(*this, value) : node.Operator::strides(*this, value);
}

void Planner::describe_outputs(const Call& call) {
  Numbers capacities = call.capacities;
  const auto take_capacity = [&](Value cache) { return std::exchange(capacities[source(cache).index], 0); };
  plan_.outputs.reserve(program_.outputs.size());
  for (const auto& [value, order, appends_to, overwrites] : program_.outputs) {
    const Tensor& own = (*this)[value];
    const Dims strides = strides_in(value, order.empty() ? contiguous_order(own.rank()) : order);
    plan_.outputs.push_back({{own.dtype, own.sizes, strides, {plan_.first_temporary()}}});
    Plan::Output& output = plan_.outputs.back();
    if (capacities.empty() || !order.empty()) continue;
    if (appends_to != kNone && own.rank() == 4 && own.bytes() >= kLeastCacheBytes)
      leave_room(output, appends_to, take_capacity(appends_to));
    if (overwrites != kNone && source(overwrites).only_reader() != nullptr && take_capacity(overwrites) > 0 &&
        (*this)[overwrites].has_strides(strides)) {
      share_memory(output, overwrites);
    }
  }
}

void Planner::leave_room(Plan::Output& output, Value cache, int64_t capacity) {
  const int64_t tokens = output.sizes[2];
  if (capacity >= tokens) {
    output.strides = (*this)[cache].strides;
    return share_memory(output, cache);
  }
  Dims sizes = output.sizes;
  sizes[2] = output.capacity = tokens + larger(kLeastSpareTokens, tokens / 8);
  output.strides = strides_for(sizes, contiguous_order(sizes.size()));
}

// The cache lies at the start of the output already, and so no stage copies it.
void Planner::share_memory(Plan::Output& output, Value cache) {
  output.shared_input = source(cache).index;
  values_[cache].tensor.address = output.address;
}

void Planner::copy_to_output(size_t index) {
  const Value value = program_.outputs[index].value;
  current_ = source(value).producer;
  copy(read(value), plan_.outputs[index]);
}

void Planner::make(const Operator& node) {
  const Operator* const reader = std::exchange(current_, &node);
  if ((*this)[node.result].elements() > 0) {
    node.prepare(*this);
  } else {
    for (int64_t i = 0; i < node.results(); ++i) write(node.result + i);
  }
  current_ = reader;
}

std::shared_ptr<PackedWeights> Planner::packings(Value constant, const std::string& use) const {
  return constants_.packings(source(constant).index, use);
}

const Tensor& Planner::read(Value value) {
  State& state = values_[value];
  if (std::exchange(state.waiting, false)) make(*source(value).producer);
  if (source(value).origin == Origin::constant && !is_made(value)) {
    state.tensor.address = {plan_.first_temporary() + std::ssize(plan_.temporaries)};
    plan_.temporaries.push_back({.constant = data_of(value)});
  }
  return state.tensor;
}

Tensor Planner::read_dense(Value value, const Dims& order) {
  const Dims strides = strides_in(value, order);
  const Tensor& own = read(value);
  if (own.has_strides(strides)) return {own.dtype, own.sizes, strides, own.address};
  Tensor& dense = copies_[value];
  if (dense.address.buffer == kNoBuffer || !dense.has_strides(strides))
    copy(own, dense = temporary(own.dtype, own.sizes, order));
  return dense;
}

Tensor Planner::read_rows(Value value, int64_t axis) {
  const Tensor& own = read(value);
  return own.row_stride(axis) ? own : read_dense(value, order_with_last(own.rank(), axis));
}

const Tensor& Planner::write(Value value) {
  Tensor& own = values_[value].tensor;
  if (is_made(value)) return own;
  const std::optional<Tensor> place = home(value);
  return own = place ? *place : temporary(own.dtype, own.sizes, own.order());
}

const Tensor& Planner::write_dense(Value value, const Dims& order) {
  Tensor& own = values_[value].tensor;
  const std::optional<Tensor> place = is_made(value) ? own : home(value);
  return own = place && place->has_strides(strides_in(value, order)) ? *place : temporary(own.dtype, own.sizes, order);
}

const Tensor& Planner::write_rows(Value value, int64_t axis) {
  Tensor& own = values_[value].tensor;
  const std::optional<Tensor> place = is_made(value) ? own : home(value);
  return own = place && place->row_stride(axis) ? *place
                                                : temporary(own.dtype, own.sizes, order_with_last(own.rank(), axis));
}

const Tensor& Planner::write_rows(Value value, int64_t axis, Value residual, Stage& stage) {
  if (residual != kNone) {
    Tensor added = read(residual);
    if (added.row_stride(axis) != write_rows(value, axis).row_stride(axis)) {
      added = read_dense(residual, order_with_last(added.rank(), axis));
      write_dense(value, order_with_last(added.rank(), axis));
    }
    stage.residual = added.address;
  }
  const Tensor& own = write_rows(value, axis);
  stage.output = own.address;
  return own;
}

void Planner::set_view(Value value, const Tensor& view) { values_[value].tensor = view; }

void Planner::invite(Value value, const Operator& host) {
  if (source(value).origin == Origin::computed) values_[value].host = &host;
}

std::optional<Tensor> Planner::home(Value value) {
  if (source(value).output != kNone) return plan_.outputs[source(value).output];
  return values_[value].host != nullptr ? values_[value].host->place_for(*this, value) : std::nullopt;
}

Tensor Planner::temporary(Dtype dtype, const Dims& sizes, const Dims& order) {
  Range& spare = spare_temporaries_;
  while (spare.size() > 0 && plan_.temporaries[spare.begin].constant != nullptr) ++spare.begin;
  const int64_t index = spare.size() > 0 ? spare.begin++ : std::ssize(plan_.temporaries);
  const Tensor made{dtype, sizes, strides_for(sizes, order), {plan_.first_temporary() + index}};
  if (index == std::ssize(plan_.temporaries)) plan_.temporaries.push_back({made.bytes()});
  plan_.temporaries[index].bytes = made.bytes();
  return made;
}

void Planner::copy(const Tensor& from, const Tensor& to) {
  if (from.elements() == 0 || (from.address == to.address && from.has_strides(to.strides))) return;
  add_helper({.layer = prepare_strided_copy(context_, from.sizes, from.strides, to.strides, bytes_of(from.dtype)),
              .inputs = {from.address},
              .output = to.address,
              .from = from.sizes,
              .bytes = 2 * static_cast<double>(from.bytes())});
}

void Planner::add_helper(Stage stage) {
  if (current_ != nullptr) stage.operators = {current_};
  stage.to = stage.from;
  push(std::move(stage));
}

void Planner::add(Stage stage, std::span<const Operator* const> fused) {
  stage.operators = {fused.begin(), fused.end()};
  if (stage.to.empty()) stage.to = (*this)[fused.back()->result].sizes;
  if (!fused[0]->operands.empty()) stage.from = (*this)[fused[0]->operands[0]].sizes;
  const bool counts_bytes = stage.bytes == 0;
  for (const Operator* node : fused) {
    stage.flops += node->flops(*this);
    for (const Value operand : node->operands)
      stage.bytes += counts_bytes && !values_[operand].waiting ? static_cast<double>((*this)[operand].bytes()) : 0;
  }
  stage.bytes += static_cast<double>((*this)[fused.back()->result].bytes());
  push(std::move(stage));
}

void Planner::push(Stage stage) {
  stage.serial = std::ssize(plan_.stages);
  plan_.stages.push_back(std::move(stage));
}

Signature signature_of(const Call& call, std::span<const Tensor> constants) {
  return {shapes_of(call.inputs), shapes_of(constants), {call.sizes.begin(), call.sizes.end()}};
}

Plan make_plan(const Context& context, const Program& program, const Call& call, const Constants& constants) {
  const Shapes shapes(program, signature_of(call, constants.tensors));
  Plan plan = std::move(Planner(context, program, shapes, constants).run(call));
  fuse_depth_first(context, plan);
  round_inputs_apart(plan);
  schedule(plan);
  return plan;
}

}  // namespace torch_ext::engine
