#include "engine/planner.h"

namespace torch_ext::engine {
namespace {

// The int64 numbers from `start` up to `end`.
class Arange final : public Operator {
 public:
  explicit Arange(Fields& fields)
      : start_(fields.optional_size("start").value_or(SizeField{})),
        end_(fields.optional_size("end").value_or(SizeField{})),
        step_(fields.integer("step", 1, 1)) {}

  Shape infer(const Shapes& shapes) const override {
    const Size span = shapes[end_] - shapes[start_];
    shapes.require(at_least(span, 0), "its end lies before its start");
    return {Dtype::int64, {step_ == 1 ? span : (span + (step_ - 1)) / step_}};
  }

  void prepare(Planner& planner) const override {
    const Tensor& own = planner.write_dense(result, {0});
    const auto count = [start = planner.number(start_), step = step_](Range range, const Buffers& buffers) {
      for (int64_t i = range.begin; i < range.end; ++i) static_cast<int64_t*>(buffers.output)[i] = start + i * step;
    };
    const double work = static_cast<double>(own.sizes[0]) / 2;
    planner.add({split_layer(planner.context(), "arange", own.sizes[0], work, count), {}, {}, {}, own.address});
  }

 private:
  const SizeField start_, end_;
  const int64_t step_;
};

const Registration<Arange> kArange("arange");

}  // namespace
}  // namespace torch_ext::engine
