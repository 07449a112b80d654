// Walks a program, and lets each operator add its stages. The planner decides where values lie: views copy nothing, and
// a value is made inside the output or the concatenation that takes it, wherever its operator can write there.
#pragma once

#include <map>
#include <unordered_map>

#include "engine/plan.h"

namespace torch_ext::engine {

class Planner {
 public:
  Planner(const Context& context, const Program& program, const Shapes& shapes, const Constants& constants);

  Plan& run(const Call& call);  // the plan has yet to be scheduled

  const Context& context() const { return context_; }
  const Program::Source& source(Value value) const { return program_.values[value]; }
  int64_t number(const SizeField& field) const { return shapes_[field].number(); }

  // Until a value has been made, it has no address, and its strides are those that its operator would give it.
  const Tensor& operator[](Value value) const { return values_[value].tensor; }
  int64_t axis_of(Value value, int64_t axis) const { return axis < 0 ? axis + (*this)[value].rank() : axis; }
  Dims strides_in(Value value, const Dims& order) const { return strides_for((*this)[value].sizes, order); }

  // Null for kNone.
  const void* data_of(Value constant) const {
    return constant == kNone ? nullptr : constants_.data[source(constant).index];
  }
  const float* floats(Value constant) const { return static_cast<const float*>(data_of(constant)); }
  std::shared_ptr<PackedWeights> packings(Value constant, const std::string& use) const;

  // Operands. All but the first copy one that lies otherwise.
  const Tensor& read(Value value);
  Tensor read_dense(Value value, const Dims& order);
  Tensor read_rows(Value value, int64_t axis);  // it has a row_stride

  // Where to make a result.
  const Tensor& write(Value value);
  const Tensor& write_dense(Value value, const Dims& order);
  const Tensor& write_rows(Value value, int64_t axis);
  // Kernels find a residual, which may be kNone, by the result's offsets. This gives the two one row_stride.
  const Tensor& write_rows(Value value, int64_t axis, Value residual, Stage& stage);
  void set_view(Value value, const Tensor& view);

  // The place that an output or a reader has for a value, if any has.
  void invite(Value value, const Operator& host);
  bool is_invited(Value value) const { return source(value).output != kNone || values_[value].host != nullptr; }
  std::optional<Tensor> home(Value value);

  // The operator that makes a value, if it is of this kind and still waits for its reader.
  template <class Kind>
  const Kind* waiting(Value value) const {
    return values_[value].waiting ? dynamic_cast<const Kind*>(source(value).producer) : nullptr;
  }
  bool is_made(Value value) const { return (*this)[value].address.buffer != kNoBuffer; }

  Tensor temporary(Dtype dtype, const Dims& sizes, const Dims& order);
  void copy(const Tensor& from, const Tensor& to);  // unless they are the same
  void add(Stage stage, std::span<const Operator* const> fused);
  void add(Stage stage) { add(std::move(stage), {&current_, 1}); }
  void add_helper(Stage stage);  // one that does none of the operator's arithmetic

  // Where something that the readers of a value share lies. It has no buffer until one of them has made it.
  Address& derived(Value value, std::string_view form, int64_t axis = -1) { return derived_[{value, form, axis}]; }

 private:
  friend class ResizablePlan;

  struct Additions {
    Range stages, temporaries;
  };

  struct State {
    Tensor tensor;
    const Operator* host = nullptr;
    bool waiting = false, has_waited = false;
    Additions additions;  // to the plan, by the operator whose first result it is
  };

  void describe_input(Value value, const Call& call);
  void describe_result(Value value);
  void describe_outputs(const Call& call);
  void leave_room(Plan::Output& output, Value cache, int64_t capacity);
  void share_memory(Plan::Output& output, Value cache);
  void make(const Operator& node);
  void copy_to_output(size_t index);
  void push(Stage stage);

  template <class Work>
  Additions additions_of(Work work) {
    const int64_t stages = std::ssize(plan_.stages), temporaries = std::ssize(plan_.temporaries);
    work();
    return {{stages, std::ssize(plan_.stages)}, {temporaries, std::ssize(plan_.temporaries)}};
  }

  Context context_;
  const Program& program_;
  const Shapes& shapes_;
  const Constants& constants_;
  std::vector<State> values_;
  std::unordered_map<Value, Tensor> copies_;  // the latest dense one of each value
  std::map<std::tuple<Value, std::string_view, int64_t>, Address> derived_;
  std::vector<Additions> output_copies_;
  Range spare_temporaries_;  // that an operator had before it was prepared again
  const Operator* current_ = nullptr;
  Plan plan_;
};

}  // namespace torch_ext::engine
