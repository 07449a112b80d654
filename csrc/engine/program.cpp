#include "engine/program.h"

#include "engine/legacy.h"

namespace torch_ext::engine {
namespace {

class Reader {
 public:
  Program read(const Words& lines) {
    for (int64_t line = 1; line < std::ssize(lines); ++line) {
      Fields fields(lines[line], line + 1, origins_);
      read_line(fields);
    }
    if (program_.outputs.empty()) Fields("", std::ssize(lines), origins_).fail("it has no output");
    return std::move(program_);
  }

 private:
  void read_line(Fields& fields) {
    const std::string_view kind = fields.kind();
    if (kind == "input") {
      if (fields.flag("padded")) program_.padded_inputs.push_back(program_.inputs);
      program_.input_values.push_back(std::ssize(origins_));
      add({Origin::input, program_.inputs++});
    } else if (kind == "constant") {
      add({Origin::constant, program_.constants++});
    } else if (kind == "size") {
      program_.size_values.push_back(std::ssize(origins_));
      add({Origin::size, program_.sizes++});
    } else if (kind == "output") {
      const Value value = fields.tensor("inputs");
      program_.values[value].output = std::ssize(program_.outputs);
      program_.outputs.push_back({value, read_order(fields, "order"),
                                  cache_of(fields, "appends", value, &Operator::appends_to),
                                  cache_of(fields, "overwrites", value, &Operator::overwrites)});
    } else {
      return read_operator(fields);
    }
    fields.finish();
  }

  Value cache_of(Fields& fields, std::string_view flag, Value output, Value (Operator::*operand)() const) const {
    if (!fields.flag(flag)) return kNone;
    const Operator* const producer = program_.values[output].producer;
    const Value first = producer != nullptr ? (producer->*operand)() : kNone;
    if (first == kNone || origins_[first] != Origin::input)
      fields.fail(quoted(flag) + " needs an operator that does so to an input");
    return first;
  }

  void read_operator(Fields& fields) {
    const auto kind = std::ranges::find(operator_kinds(), fields.kind(), &OperatorKind::name);
    if (kind == operator_kinds().end()) fields.fail("no operator is called " + quoted(fields.kind()));
    Operator& node = *program_.operators.emplace_back(kind->make(fields));
    node.kind = kind->name;
    if (fields.has("name")) node.name = fields.required_words("name", 1)[0];
    if (!std::ranges::all_of(node.name, [](char c) { return c > ' ' && c <= '~'; }))
      fields.fail("a name must be ASCII");
    node.operands = fields.finish();
    node.result = std::ssize(origins_);
    for (const Value operand : node.operands) program_.values[operand].readers.push_back(&node);
    for (const Value each : fields.measured()) program_.values[each].size_readers.push_back(&node);
    program_.extends_a_cache |= node.appends_to() != kNone && origins_[node.appends_to()] == Origin::input;
    for (int64_t i = 0; i < node.results(); ++i) add({.producer = &node});
  }

  void add(const Program::Source& source) {
    program_.values.push_back(source);
    origins_.push_back(source.origin);
  }

  Program program_;
  std::vector<Origin> origins_;
};

}  // namespace

std::vector<OperatorKind>& operator_kinds() {
  static auto* const kinds = new std::vector<OperatorKind>;  // programs can be read during static destruction
  return *kinds;
}

Dims read_order(Fields& fields, std::string_view name) {
  const Numbers order = fields.integers(name, 0);
  for (int64_t dim = 0; dim < std::ssize(order); ++dim) {
    if (std::ranges::count(order, dim) != 1) fields.fail(quoted(name) + " must list each dimension once");
  }
  return {order.begin(), order.end()};
}

Program read_program(std::string_view text, const Numbers& input_ranks) {
  const Words lines = split(text, '\n');
  const std::vector<Origin> no_values;
  const Fields header("", 1, no_values);
  if (lines.empty() || !lines[0].starts_with(kHeader)) header.fail("it does not begin with " + quoted(kHeader));
  const auto version = header.number<int64_t>(lines[0].substr(kHeader.size()));
  if (version == 2) return read_program(from_version_2(lines, input_ranks), {});
  if (version != kFormatVersion) {
    throw std::invalid_argument("this model has format version " + std::to_string(version) +
                                ", but this release of torch_ext reads programs of versions 2 to " +
                                std::to_string(kFormatVersion) + ". Upgrade torch_ext.");
  }
  return Reader().read(lines);
}

}  // namespace torch_ext::engine
