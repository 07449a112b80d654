#include "engine/legacy.h"

#include "engine/program.h"

namespace torch_ext::engine {
namespace {

struct Renaming {
  std::string_view from, to;
};
constexpr Renaming kKinds[] = {{"mean", "global_avg_pool"}, {"pass", "affine"}};
constexpr Renaming kWeightFields[] = {
    {"weight", "weight"}, {"bias", "bias"},     {"scale", "scale"},    {"statistics", "statistics"},
    {"shift", "shift"},   {"slopes", "slopes"}, {"ranges", "qparams"}, {"output_range", "output_qparams"}};
constexpr Renaming kNumberFields[] = {
    {"stride", "stride"},       {"padding", "padding"},      {"dilation", "dilation"},
    {"groups", "groups"},       {"kernel", "kernel"},        {"extra", "output_padding"},
    {"ceil_mode", "ceil_mode"}, {"border", "border"},        {"count_padding", "count_include_pad"},
    {"axis", "axis"},           {"causal", "causal"},        {"spelt_out", "decomposed"},
    {"size", "size"},           {"linear", "linear"},        {"align_corners", "align_corners"},
    {"int16", "int16"},         {"epsilon", "epsilon"},      {"factor", "factor"},
    {"name", "name"},           {"activation", "activation"}};
constexpr std::string_view kUnchanged =
    "conv linear int8_conv int8_linear transposed_conv int8_transposed_conv max_pool avg_pool mean pass interleave "
    "layer_norm rms_norm group_norm softmax resize pixel_shuffle";
constexpr int64_t kMostWeights = 1 << 20;

std::string joined(const auto& words, char separator = ',') {
  std::string text;
  for (const auto& word : words) text.append(text.empty() ? 0 : 1, separator).append(word);
  return text;
}

class Translator {
 public:
  explicit Translator(const Numbers& input_ranks) : input_ranks_(input_ranks) {}

  std::string run(const Words& lines) {
    const std::vector<Origin> no_values;
    for (int64_t line = 1; line < std::ssize(lines); ++line) {
      Fields fields(lines[line], line + 1, no_values);
      steps_.push_back(translate(fields));
      fields.finish();
    }
    return text_;
  }

 private:
  struct Step {
    std::string value;  // empty for an output
    int64_t rank = 0;

    bool is_image() const { return rank == 4 || rank == 5; }
    std::string channel_axis() const { return is_image() ? " axis=1" : " axis=-1"; }
    std::string channels_last() const { return rank == 4 ? " order=0,2,3,1" : rank == 5 ? " order=0,2,3,4,1" : ""; }
  };

  std::string add(const std::string& line) {
    text_.append("\n").append(line);
    return "%" + std::to_string(values_++);
  }
  std::string add(const std::string& kind, const std::string& inputs, const std::string& rest) {
    return add(kind + " inputs=" + inputs + rest);
  }

  std::vector<Step> operands(Fields& fields, std::string_view name, size_t count = 0) const {
    std::vector<Step> found;
    for (const int64_t index : fields.integers(name, 0)) {
      if (index >= std::ssize(steps_) || steps_[index].value.empty())
        fields.fail(quoted(name) + " names no earlier value");
      found.push_back(steps_[index]);
    }
    if (count != 0 && found.size() != count) fields.fail(quoted(name) + " has the wrong count of numbers");
    return found;
  }

  static std::string values_of(const std::vector<Step>& steps) {
    std::vector<std::string> values(steps.size());
    std::ranges::transform(steps, values.begin(), &Step::value);
    return joined(values);
  }

  // The fields that have at most changed their names.
  std::string common_fields(Fields& fields) {
    std::string text;
    for (const char* name : {"residual", "gate", "mask"}) {
      if (fields.has(name)) text.append(" ").append(name).append("=").append(values_of(operands(fields, name, 1)));
    }
    for (const auto& [from, to] : kWeightFields) {
      std::vector<std::string> values;
      for (const int64_t index : fields.integers(from, 0)) {
        if (index >= kMostWeights) fields.fail(quoted(from) + " is out of range");
        while (std::ssize(weights_) <= index) weights_.push_back(add("constant"));
        values.push_back(weights_[index]);
      }
      if (!values.empty()) text.append(" ").append(to).append("=").append(joined(values));
    }
    for (const auto& [from, to] : kNumberFields) {
      if (fields.has(from)) text.append(" ").append(to).append("=").append(joined(fields.words(from)));
    }
    return text;
  }

  Step translate(Fields& fields) {
    std::string kind(fields.kind());
    if (kind == "input") {
      fields.words("name");
      return {add("input"), inputs_ < std::ssize(input_ranks_) ? input_ranks_[inputs_++] : 0};
    }
    if (kind == "attention") return attention(fields);
    if (kind == "gather") return gather(fields);
    if (kind == "add" || kind == "subtract" || kind == "multiply" || kind == "divide") return arithmetic(fields);
    const std::vector<Step> inputs = operands(fields, "inputs", kind == "pass" ? 0 : kind == "interleave" ? 2 : 1);
    if (inputs.empty()) fields.fail("pass lacks 'inputs'");
    const Step& input = inputs[0];
    std::string rest = common_fields(fields);
    if (kind == "output") {
      text_.append("\noutput inputs=")
          .append(input.value)
          .append(fields.integer("planar", 0) != 0 ? "" : input.channels_last());
      return {};
    }
    if (kind == "flatten") return {add("reshape", input.value, rest + " axis=1 count=3 shape=-1"), 2};
    if (kind == "unflatten") return {add("reshape", input.value, rest + " axis=2 count=0 shape=1,1"), 4};
    if (kind == "slice") {
      const Words bounds = fields.required_words("channels", 2);
      rest.append(input.channel_axis()).append(" start=").append(bounds[0]).append(" end=").append(bounds[1]);
      return {add("slice", input.value, rest), input.rank};
    }
    if (std::ranges::count(split(kUnchanged, ' '), kind) == 0) fields.fail("no operator is called " + quoted(kind));
    if (kind == "pass" || kind == "layer_norm" || kind == "rms_norm") rest += input.channel_axis();
    if (const Renaming* found = std::ranges::find(kKinds, kind, &Renaming::from); found != std::end(kKinds))
      kind = found->to;
    return {add(kind, values_of(inputs), rest), input.rank};
  }

  // Rows hold their heads side by side, and so does the result.
  Step attention(Fields& fields) {
    std::vector<Step> inputs = operands(fields, "inputs", 3);
    const Words heads = fields.required_words("heads", 3);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].rank == 4) continue;
      const std::string apart =
          add("reshape", inputs[i].value, " axis=2 count=1 shape=" + std::string(heads[i]) + ",-1");
      inputs[i].value = add("permute", apart, " order=0,2,1,3");
    }
    const std::string rest = common_fields(fields);
    const std::string result = add("attention", values_of(inputs), rest);
    return {add("reshape", add("permute", result, " order=0,2,1,3"), " axis=2 count=2 shape=-1"), 3};
  }

  // Pixels are counted from 1, in a tensor with one channel.
  Step gather(Fields& fields) {
    const std::vector<Step> inputs = operands(fields, "inputs", 2);
    const Step& data = inputs[0];
    const Step& places = inputs[1];
    const std::string pixels = data.is_image() ? add("permute", data.value, data.channels_last()) : data.value;
    const std::string rows = add("reshape", pixels, " axis=0 count=" + std::to_string(data.rank - 1) + " shape=-1");
    const std::string numbers = add("reshape", places.value, places.channel_axis() + " count=1");
    const std::string indices = add("elementwise expression=" + numbers + ",1,subtract dtype=int64");
    const std::string rest = common_fields(fields);
    const std::string result = add("gather", rows, " indices=" + indices + " axis=0 out_of_range=zeros" + rest);
    if (!places.is_image()) return {result, places.rank};
    return {add("permute", result, places.rank == 4 ? " order=0,3,1,2" : " order=0,4,1,2,3"), places.rank};
  }

  Step arithmetic(Fields& fields) {
    const std::vector<Step> inputs = operands(fields, "inputs", 2);
    const auto activation = [&](std::string_view name) {
      return fields.has(name) ? "," + joined(fields.required_words(name, 3), ':') : "";
    };
    const std::string expression = inputs[0].value + activation("left") + "," + inputs[1].value + activation("right") +
                                   "," + std::string(fields.kind()) + activation("activation");
    const std::string rest = common_fields(fields);
    return {add("elementwise dtype=float32 expression=" + expression + rest), larger(inputs[0].rank, inputs[1].rank)};
  }

  const Numbers& input_ranks_;
  std::string text_ = std::string(kHeader) + std::to_string(kFormatVersion);
  std::vector<Step> steps_;
  std::vector<std::string> weights_;
  int64_t inputs_ = 0, values_ = 0;
};

}  // namespace

std::string from_version_2(const Words& lines, const Numbers& input_ranks) {
  return Translator(input_ranks).run(lines);
}

}  // namespace torch_ext::engine
