#pragma once

#include "engine/operators/epilogue.h"
#include "ops/conv/conv.h"

namespace torch_ext::engine {

// What convolutions and linear layers share, in float32 and in int8.
class Weighted : public Operator {
 public:
  template <class Problem>
  struct Held {
    Problem problem;
    std::shared_ptr<Terms> terms;
  };

  explicit Weighted(Fields& fields);

  Held<ConvProblem<Float32>> float_problem(const Planner& planner, const Layout& from, const Layout& to) const;
  Held<QuantizedConv> quantized_problem(const Planner& planner, const Layout& from, const Layout& to) const;

  const Value input, weight;
  const EpilogueFields epilogue;
  const bool is_int8, int16, bfloat16;

 protected:
  virtual ConvShape conv_shape(const Planner& planner) const = 0;
  virtual Filter filter(const Planner& planner, const std::string& use, Terms& terms) const;
  virtual Border border() const { return Border::constant; }

  // The sizes of a weight of up to `rank` dimensions. One that lacks some has a single tap in the first of those.
  Dims filter_sizes(const Shapes& shapes, int64_t rank) const;
  void require_channels(const Shapes& shapes, Size given, int64_t wanted) const;
  Shape checked_result(const Shapes& shapes, const Sizes& sizes, int64_t channels) const;

  // Adds the stage of the layer that `prepare_float` or `prepare_int8` makes.
  template <class PrepareFloat, class PrepareInt8>
  void add_stage(Planner& planner, Stage stage, const Layout& from, const Layout& to, PrepareFloat prepare_float,
                 PrepareInt8 prepare_int8) const {
    const auto make = [&](const auto& held, auto prepare_layer) {
      stage.layer = prepare_layer(planner.context(), held.problem);
      stage.layer->keep_alive(held.terms);
    };
    is_int8 ? make(quantized_problem(planner, from, to), prepare_int8)
            : make(float_problem(planner, from, to), prepare_float);
    planner.add(std::move(stage));
  }
};

}  // namespace torch_ext::engine
