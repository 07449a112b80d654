// A program is a graph of our operators. It holds no ISA, algorithm or packing, so a saved one runs on any CPU.
// docs/programs.md gives its text.
#pragma once

#include "engine/operator.h"

namespace torch_ext::engine {

inline constexpr int64_t kFormatVersion = 3;
inline constexpr std::string_view kHeader = "torch_ext program ";

struct Program {
  struct Source {
    Origin origin = Origin::computed;
    int64_t index = 0;  // among the values of its origin, unless it is computed
    const Operator* producer = nullptr;
    std::vector<const Operator*> readers = {};       // once for each time that they name it
    std::vector<const Operator*> size_readers = {};  // those that name it, or one of its dimensions, as a size
    int64_t output = kNone;                          // the last one that returns it

    const Operator* only_reader() const { return readers.size() == 1 && output == kNone ? readers[0] : nullptr; }
  };
  struct Output {
    Value value = kNone;
    Dims order;  // of its dimensions in memory, the outermost first; empty if it is contiguous
    // A key-value cache among the inputs, which it may share its memory with. It is longer than that, or else as long.
    Value appends_to = kNone, overwrites = kNone;
  };

  std::vector<std::unique_ptr<Operator>> operators;
  std::vector<Source> values;
  std::vector<Output> outputs;
  int64_t inputs = 0, constants = 0, sizes = 0;
  Values input_values, size_values;
  bool extends_a_cache = false;  // its next call will have other sizes
  Numbers padded_inputs;         // int64 vectors that end before their first negative element
};

// Checks all that needs no tensor. Throws std::invalid_argument. Only text of format version 2 needs the ranks of the
// inputs, and the program then serves only those.
Program read_program(std::string_view text, const Numbers& input_ranks);

// Reads a field that lists each of some dimensions once.
Dims read_order(Fields& fields, std::string_view name);

}  // namespace torch_ext::engine
