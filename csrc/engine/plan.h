// A plan is a program prepared for one set of input shapes: its stages, their order, and where each value lies.
#pragma once

#include <functional>

#include "engine/program.h"
#include "ops/conv/packed_weights.h"
#include "ops/layer.h"

namespace torch_ext::engine {

// They must stay as they are for as long as a plan is used. A vector among them is dense.
struct Constants {
  std::span<const Tensor> tensors;
  std::span<const void* const> data;
  // `use` holds whatever else the packings depend on.
  std::function<std::shared_ptr<PackedWeights>(int64_t index, const std::string& use)> packings;
};

// One kernel: an operator, or several that were fused.
struct Stage {
  Prepared layer;
  std::vector<Address> inputs;
  Address residual = {}, gate = {}, output = {};
  int64_t waits_for = 0;  // that many stages, from the first on, must be done before it starts
  int64_t serial = 0;     // how many were added before it

  // For profiles.
  std::vector<const Operator*> operators = {};
  Dims from = {}, to = {};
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

// A call's buffers are its inputs, then its outputs, and then the temporaries. It must not outlive its program.
struct Plan {
  struct Temporary {
    int64_t bytes = 0;
    int64_t room = bytes;            // that the arena has for it
    int64_t offset = 0;              // in the arena
    const void* constant = nullptr;  // which takes no room there
  };

  struct Output : Tensor {
    int64_t capacity = 0;          // of its third dimension, if there is spare room behind that
    int64_t shared_input = kNone;  // whose memory it must be given
  };

  std::vector<Stage> stages;
  int64_t inputs = 0;
  std::vector<Output> outputs;
  std::vector<Temporary> temporaries;
  int64_t arena_bytes = 0;
  int64_t threads = 1;  // the most that any stage is worth

  int64_t first_temporary() const { return inputs + std::ssize(outputs); }
};

// What a plan is made for.
struct Call {
  std::vector<Tensor> inputs;
  Numbers sizes = {};
  // For each input, how many tokens its memory holds from its first one on, or 0 if no output may share that memory.
  // Without them, no output gets spare room either.
  Numbers capacities = {};
};

Signature signature_of(const Call& call, std::span<const Tensor> constants);

// Throws as Shapes does if the tensors do not fit the program.
Plan make_plan(const Context& context, const Program& program, const Call& call, const Constants& constants);

}  // namespace torch_ext::engine
