// A plan is a program prepared for one set of input shapes: its stages, their order, and where each value lies.
#pragma once

#include <functional>

#include "engine/shapes.h"
#include "ops/conv/packed_weights.h"
#include "ops/layer.h"

namespace torch_ext::engine {

// Rows are dense, and so is a vector.
struct TensorInfo {
  Shape<int64_t> shape;
  Layout layout;
  const void* data = nullptr;  // of a weight; it must stay as it is for as long as the plan is used
};

struct Weights {
  std::vector<TensorInfo> tensors;
  // `use` holds whatever else the packings depend on.
  std::function<std::shared_ptr<PackedWeights>(int64_t index, const std::string& use)> packings;
};

inline constexpr int64_t kNoBuffer = -1;

struct Address {
  int64_t buffer = kNoBuffer;
  int64_t offset = 0;  // bytes
  bool operator==(const Address&) const = default;
};

// One layer, or several that were fused.
struct Stage {
  Prepared layer;
  std::vector<Address> inputs;
  Address residual, gate, output;
  int64_t waits_for = 0;  // that many stages, from the first on, must be done before it starts

  // For profiles.
  std::string name;
  Kind kind = Kind::pass;
  Shape<int64_t> from, to;
  double flops = 0;  // of the direct method
  double bytes = 0;  // that it must read and write

  template <class Visit>
  void each_read(Visit visit) const {
    for (const Address& input : inputs) visit(input.buffer);
    for (const Address& term : {residual, gate}) {
      if (term.buffer != kNoBuffer) visit(term.buffer);
    }
  }
};

struct Output {
  Shape<int64_t> shape;
  bool planar = false;  // an image is otherwise channels-last
};

// A call's buffers are its inputs, then its outputs, and then the temporaries.
struct Plan {
  struct Temporary {
    int64_t bytes = 0;
    int64_t offset = 0;  // in the arena
  };

  std::vector<Stage> stages;
  int64_t inputs = 0;
  std::vector<Output> outputs;
  std::vector<Temporary> temporaries;
  int64_t arena_bytes = 0;
  int64_t threads = 1;  // the most that any stage is worth

  int64_t first_temporary() const { return inputs + std::ssize(outputs); }
};

// Throws std::invalid_argument if the tensors do not fit the program.
Plan make_plan(const Context& context, const Program& program, const std::vector<TensorInfo>& inputs,
               const Weights& weights);

}  // namespace torch_ext::engine
