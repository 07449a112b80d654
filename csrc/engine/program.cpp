#include "engine/program.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>

#include "ops/activations.h"

namespace torch_ext::engine {
namespace {

constexpr std::string_view kHeader = "torch_ext program ";
constexpr int64_t kLargestNumber = INT32_MAX;  // so that products of two fit int64
constexpr int64_t kAnyCount = 0;

// The table of layers. Each row lists the fields that a line must have, and those that it may.
struct Syntax {
  Kind kind;
  const char* name;
  int64_t inputs;
  std::string_view required, optional;
};
constexpr Syntax kLayers[] = {
    {Kind::input, "input", kAnyCount, "", ""},
    {Kind::output, "output", 1, "inputs planar", ""},
    {Kind::conv, "conv", 1, "inputs weight stride padding dilation groups",
     "bias residual activation slopes statistics scale shift epsilon border int16"},
    {Kind::linear, "linear", 1, "inputs weight", "bias residual activation slopes int16"},
    {Kind::int8_conv, "int8_conv", 1, "inputs ranges weight scale bias stride padding dilation groups",
     "residual output_range activation"},
    {Kind::int8_linear, "int8_linear", 1, "inputs ranges weight scale bias", "output_range activation"},
    {Kind::transposed_conv, "transposed_conv", 1, "inputs weight stride padding extra",
     "dilation groups bias residual activation slopes statistics scale shift epsilon int16"},
    {Kind::int8_transposed_conv, "int8_transposed_conv", 1, "inputs ranges weight scale bias stride padding extra",
     "residual output_range activation"},
    {Kind::max_pool, "max_pool", 1, "inputs kernel stride padding dilation ceil_mode", ""},
    {Kind::avg_pool, "avg_pool", 1, "inputs kernel stride padding ceil_mode count_padding", "ranges"},
    {Kind::mean, "mean", 1, "inputs", "ranges"},
    {Kind::pass, "pass", kAnyCount, "inputs",
     "ranges scale gate bias residual output_range activation slopes statistics shift epsilon"},
    {Kind::interleave, "interleave", 2, "inputs", ""},
    {Kind::slice, "slice", 1, "inputs channels", ""},
    {Kind::flatten, "flatten", 1, "inputs", ""},
    {Kind::unflatten, "unflatten", 1, "inputs", ""},
    {Kind::layer_norm, "layer_norm", 1, "inputs epsilon", "scale shift residual activation"},
    {Kind::rms_norm, "rms_norm", 1, "inputs epsilon", "scale residual activation"},
    {Kind::group_norm, "group_norm", 1, "inputs groups epsilon", "scale shift activation slopes"},
    {Kind::softmax, "softmax", 1, "inputs axis", ""},
    {Kind::attention, "attention", 3, "inputs heads factor causal spelt_out", "mask int16"},
    {Kind::add, "add", 2, "inputs", "left right activation"},
    {Kind::subtract, "subtract", 2, "inputs", "left right activation"},
    {Kind::multiply, "multiply", 2, "inputs", "left right activation"},
    {Kind::divide, "divide", 2, "inputs", "left right activation"},
    {Kind::resize, "resize", 1, "inputs linear align_corners", "size factor"},
    {Kind::pixel_shuffle, "pixel_shuffle", 1, "inputs size", ""},
    {Kind::gather, "gather", 2, "inputs", ""},
};

enum class Refers : uint8_t { to_nothing, to_values, to_weights };

struct Field {
  std::string_view name;
  Numbers Step::* member;
  int64_t count;
  int64_t least = 0;
  Refers refers = Refers::to_nothing;
};
constexpr Field kFields[] = {
    {"inputs", &Step::inputs, kAnyCount, 0, Refers::to_values},
    {"residual", &Step::residual, 1, 0, Refers::to_values},
    {"gate", &Step::gate, 1, 0, Refers::to_values},
    {"mask", &Step::mask, 1, 0, Refers::to_values},
    {"statistics", &Step::statistics, 2, 0, Refers::to_weights},
    {"shift", &Step::shift, 1, 0, Refers::to_weights},
    {"slopes", &Step::slopes, 1, 0, Refers::to_weights},
    {"weight", &Step::weight, 1, 0, Refers::to_weights},
    {"bias", &Step::bias, 1, 0, Refers::to_weights},
    {"scale", &Step::scale, 1, 0, Refers::to_weights},
    {"ranges", &Step::ranges, kAnyCount, 0, Refers::to_weights},
    {"output_range", &Step::output_range, 1, 0, Refers::to_weights},
    {"stride", &Step::stride, kAnyCount, 1},
    {"padding", &Step::padding, kAnyCount},
    {"dilation", &Step::dilation, kAnyCount, 1},
    {"groups", &Step::groups, 1, 1},
    {"kernel", &Step::kernel, kAnyCount, 1},
    {"extra", &Step::extra, kAnyCount},
    {"ceil_mode", &Step::ceil_mode, 1},
    {"count_padding", &Step::count_padding, 1},
    {"channels", &Step::channels, 2},
    {"planar", &Step::planar, 1},
    {"border", &Step::border, 1},
    {"axis", &Step::axis, 1},
    {"heads", &Step::heads, 3, 1},
    {"causal", &Step::causal, 1},
    {"spelt_out", &Step::spelt_out, 1},
    {"size", &Step::size, kAnyCount, 1},
    {"linear", &Step::linear, 1},
    {"align_corners", &Step::align_corners, 1},
    {"int16", &Step::int16, 1, 1},
};

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    parts.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(text.size(), parts.back().size() + 1));
  }
  return parts;
}

// A damaged file may hold any bytes, and an error must be valid text.
std::string quoted(std::string_view text) {
  std::string shown(text.substr(0, 40));
  std::ranges::replace_if(shown, [](char c) { return c < ' ' || c > '~'; }, '?');
  return "'" + shown + "'";
}

class Reader {
 public:
  Program read(std::string_view text) {
    const auto lines = split(text, '\n');
    if (lines.empty() || !lines[0].starts_with(kHeader)) fail("it does not begin with " + quoted(kHeader));
    if (const auto version = number<int64_t>(lines[0].substr(kHeader.size())); version != kFormatVersion) {
      throw std::invalid_argument("this model has format version " + std::to_string(version) +
                                  ", but this release of torch_ext reads programs of version " +
                                  std::to_string(kFormatVersion) + ". Upgrade torch_ext.");
    }
    for (line_ = 1; line_ < lines.size(); ++line_) program_.steps.push_back(read_step(split(lines[line_], ' ')));
    if (program_.steps.empty() || program_.steps.back().kind != Kind::output) fail("it does not end in an output");
    return std::move(program_);
  }

 private:
  [[noreturn]] void fail(const std::string& why) const {
    throw std::invalid_argument("the program is damaged at line " + std::to_string(line_ + 1) + ": " + why);
  }

  template <class T>
  T number(std::string_view text) const {
    T value{};
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc{} || end != text.end()) fail(quoted(text) + " is no number");
    return value;
  }

  Step read_step(const std::vector<std::string_view>& words) {
    const std::string_view first = words.empty() ? "" : words[0];
    const Syntax* syntax = std::ranges::find(kLayers, first, &Syntax::name);
    if (syntax == std::end(kLayers)) fail("no layer is called " + quoted(first));
    auto missing = split(syntax->required, ' ');
    auto allowed = split(syntax->optional, ' ');
    allowed.emplace_back("name");
    Step step;
    step.kind = syntax->kind;
    for (size_t i = 1; i < words.size(); ++i) {
      const std::string_view key = words[i].substr(0, words[i].find('='));
      if (key == words[i] || std::erase(missing, key) + std::erase(allowed, key) == 0)
        fail(quoted(words[i]) + " is not a field of " + syntax->name + ", or comes twice");
      read_field(key, words[i].substr(key.size() + 1), step);
    }
    if (!missing.empty()) fail(syntax->name + (" lacks " + quoted(missing[0])));
    if (syntax->inputs != kAnyCount && std::ssize(step.inputs) != syntax->inputs)
      fail(syntax->name + (" takes " + std::to_string(syntax->inputs) + " inputs"));
    program_.inputs += step.kind == Kind::input ? 1 : 0;
    return step;
  }

  void read_field(std::string_view key, std::string_view value, Step& step) {
    const auto items = split(value, ',');
    if (key == "name") {
      if (!std::ranges::all_of(value, [](char c) { return c > ' ' && c <= '~'; })) fail("a name must be ASCII");
      step.name = value;
    } else if (key == "activation" || key == "left" || key == "right") {
      if (items.size() != 3) fail("an activation is a name and two numbers");
      const auto activation = activation_named(items[0], number<double>(items[1]), number<double>(items[2]));
      if (!activation) fail("no activation is called " + quoted(items[0]));
      (key == "left" ? step.left : key == "right" ? step.right : step.activation) = *activation;
    } else if (key == "epsilon" || key == "factor") {
      if (items.empty()) fail(quoted(key) + " has the wrong count of numbers");
      for (const std::string_view item : items)
        (key == "factor" ? step.factor : step.epsilon).push_back(number<double>(item));
    } else {
      const Field& field = *std::ranges::find(kFields, key, &Field::name);
      if (items.empty() || (field.count != kAnyCount && std::ssize(items) != field.count))
        fail(quoted(key) + " has the wrong count of numbers");
      for (const std::string_view item : items) (step.*field.member).push_back(checked(field, number<int64_t>(item)));
    }
  }

  int64_t checked(const Field& field, int64_t value) {
    if (value < field.least || value > kLargestNumber) fail(quoted(field.name) + " is out of range");
    if (field.refers == Refers::to_weights) program_.weights = std::max(program_.weights, value + 1);
    if (field.refers == Refers::to_values &&
        (value >= std::ssize(program_.steps) || program_.steps[value].kind == Kind::output)) {
      fail(quoted(field.name) + " names no earlier value");
    }
    return value;
  }

  Program program_;
  size_t line_ = 0;
};

}  // namespace

Numbers Step::operands() const {
  Numbers all = inputs;
  for (const Numbers* more : {&residual, &gate, &mask}) all.insert(all.end(), more->begin(), more->end());
  return all;
}

Program read_program(std::string_view text) { return Reader().read(text); }

const char* kind_name(Kind kind) { return std::ranges::find(kLayers, kind, &Syntax::kind)->name; }

}  // namespace torch_ext::engine
