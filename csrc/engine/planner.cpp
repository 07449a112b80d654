#include "engine/planner.h"

#include <utility>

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
  values_.reserve(program.values.size());
  plan_.stages.reserve(program.operators.size() / 2);
  plan_.inputs = program.inputs;
}

Plan Planner::run(const std::vector<Tensor>& inputs, Numbers capacities) {
  for (Value value = 0; value < std::ssize(program_.values); ++value) describe(value, inputs);
  for (const auto& [value, order, cache] : program_.outputs) {
    const Tensor& own = (*this)[value];
    const Dims strides = strides_in(value, order.empty() ? contiguous_order(own.rank()) : order);
    plan_.outputs.push_back({{own.dtype, own.sizes, strides, {plan_.first_temporary()}}});
    if (cache != kNone && !capacities.empty() && order.empty() && own.rank() == 4 && own.bytes() >= kLeastCacheBytes)
      leave_room(plan_.outputs.back(), cache, std::exchange(capacities[source(cache).index], 0));
  }
  for (auto node = program_.operators.rbegin(); node != program_.operators.rend(); ++node) {
    if ((*this)[(*node)->result].elements() > 0) (*node)->invite_operands(*this);
  }
  for (const auto& node : program_.operators) {
    if ((*this)[node->result].elements() > 0 && node->waits_for_reader(*this)) {
      values_[node->result].waiting = true;
    } else {
      make(*node);
    }
  }
  for (size_t index = 0; index < plan_.outputs.size(); ++index) {
    const Value value = program_.outputs[index].value;
    current_ = source(value).producer;
    copy(read(value), plan_.outputs[index]);
  }
  return std::move(plan_);
}

void Planner::describe(Value value, const std::vector<Tensor>& inputs) {
  const Program::Source& own = source(value);
  Tensor& tensor = values_.emplace_back().tensor;
  if (own.origin == Origin::input) {
    tensor = inputs[own.index];
    tensor.address = {own.index};
  } else if (own.origin == Origin::constant) {
    tensor = constants_.tensors[own.index];
  } else if (own.origin == Origin::computed) {
    tensor.dtype = shapes_[value].dtype;
    for (const Size& size : shapes_[value].sizes) tensor.sizes.push_back(size.number());
    tensor.strides =
        tensor.elements() > 0 ? own.producer->strides(*this, value) : own.producer->Operator::strides(*this, value);
  }
}

// Where the cache has room, it lies at the start of the output already, and so no stage copies it.
void Planner::leave_room(Plan::Output& output, Value cache, int64_t capacity) {
  const auto with_capacity = [&](int64_t tokens) {
    Dims sizes = output.sizes;
    sizes[2] = output.capacity = tokens;
    output.strides = strides_for(sizes, contiguous_order(sizes.size()));
    return output.strides;
  };
  const int64_t tokens = output.sizes[2];
  if (capacity >= tokens && (*this)[cache].has_strides(with_capacity(capacity))) {
    output.shared_input = source(cache).index;
    values_[cache].tensor.address = output.address;
  } else {
    with_capacity(tokens + larger(kLeastSpareTokens, tokens / 8));
  }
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
  const Tensor made{dtype, sizes, strides_for(sizes, order), {plan_.first_temporary() + std::ssize(plan_.temporaries)}};
  plan_.temporaries.push_back({made.bytes()});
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
  plan_.stages.push_back(std::move(stage));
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
  plan_.stages.push_back(std::move(stage));
}

Plan make_plan(const Context& context, const Program& program, const std::vector<Tensor>& inputs, const Numbers& sizes,
               const Constants& constants, const Numbers& capacities) {
  const Shapes shapes(program, {shapes_of(inputs), shapes_of(constants.tensors), {sizes.begin(), sizes.end()}});
  Context inside_region = context;
  inside_region.threads.work_per_thread = kWorkPerWaitingThread;
  Plan plan = Planner(inside_region, program, shapes, constants).run(inputs, capacities);
  schedule(plan);
  return plan;
}

}  // namespace torch_ext::engine
