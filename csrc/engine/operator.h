// All that the engine knows of an operator. Each has one file in operators/, where it registers itself.
#pragma once

#include <memory>

#include "engine/fields.h"
#include "engine/shapes.h"
#include "engine/tensor.h"

namespace torch_ext::engine {

class Planner;

// One line of a program. A subclass reads its fields in its constructor.
class Operator {
 public:
  Operator() = default;
  Operator(const Operator&) = delete;
  Operator& operator=(const Operator&) = delete;
  virtual ~Operator() = default;

  virtual int64_t results() const { return 1; }

  // The shape rule. It checks all that `prepare` relies on, and is called once for each result.
  virtual Shape infer(const Shapes& shapes) const = 0;

  // The strides that a result gets unless a reader has a place for it. Contiguous by default.
  virtual Dims strides(const Planner& planner, Value own) const;

  // Adds the stages that make the results, which are not empty, or says what they are views of.
  virtual void prepare(Planner& planner) const = 0;

  // An operator may ask for its operands to be made where it needs them, and is then asked where that is.
  virtual void invite_operands(Planner&) const {}
  virtual std::optional<Tensor> place_for(Planner&, Value) const { return std::nullopt; }

  // True if its only reader may fuse it. It is then prepared only if that reader asks for its result.
  virtual bool waits_for_reader(const Planner&) const { return false; }

  // The operand that its result begins with along the third dimension, if any.
  virtual Value appends_to() const { return kNone; }
  // The operand that its result is a copy of but for some elements, if any.
  virtual Value overwrites() const { return kNone; }

  virtual double flops(const Planner&) const { return 0; }  // of the direct method

  const char* kind = "";
  std::string name;  // in the user's model
  Values operands;
  Value result = kNone;  // the first one
};

using OperatorFactory = std::unique_ptr<Operator> (*)(Fields& fields);

struct OperatorKind {
  const char* name;
  OperatorFactory make;
};
std::vector<OperatorKind>& operator_kinds();

// A file defines one of these for each name of its operator.
template <class Kind>
struct Registration {
  explicit Registration(const char* name) {
    operator_kinds().push_back(
        {name, [](Fields& fields) -> std::unique_ptr<Operator> { return std::make_unique<Kind>(fields); }});
  }
};

}  // namespace torch_ext::engine
