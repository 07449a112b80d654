#include "engine/fields.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>

#include "ops/activations.h"

namespace torch_ext::engine {

Words split(std::string_view text, char separator) {
  Words parts;
  while (!text.empty()) {
    parts.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(text.size(), parts.back().size() + 1));
  }
  return parts;
}

std::string quoted(std::string_view text) {
  std::string shown(text.substr(0, 40));
  std::ranges::replace_if(shown, [](char c) { return c < ' ' || c > '~'; }, '?');
  return "'" + shown + "'";
}

Fields::Fields(std::string_view line, int64_t line_number, const std::vector<Origin>& origins)
    : line_number_(line_number), origins_(origins) {
  const Words all = split(line, ' ');
  kind_ = all.empty() ? "" : all[0];
  for (size_t i = 1; i < all.size(); ++i) {
    const std::string_view name = all[i].substr(0, all[i].find('='));
    if (name.size() + 1 >= all[i].size() || has(name)) fail(quoted(all[i]) + " is no field, or comes twice");
    fields_.emplace_back(name, all[i].substr(name.size() + 1));
  }
}

bool Fields::has(std::string_view name) const {
  return std::ranges::any_of(fields_, [&](const auto& field) { return field.first == name; });
}

void Fields::fail(const std::string& why) const {
  throw std::invalid_argument("the program is damaged at line " + std::to_string(line_number_) + ": " + why);
}

Words Fields::words(std::string_view name) {
  const auto found = std::ranges::find_if(fields_, [&](const auto& field) { return field.first == name; });
  if (found == fields_.end()) return {};
  Words result = split(found->second, ',');
  fields_.erase(found);
  return result;
}

Words Fields::required_words(std::string_view name, int64_t count) {
  Words result = words(name);
  if (result.empty()) fail(quoted(kind_) + " lacks " + quoted(name));
  if (count != kAnyCount && std::ssize(result) != count)
    fail(quoted(name) + " takes " + std::to_string(count) + " items");
  return result;
}

template <class T>
T Fields::number(std::string_view word) const {
  T result{};
  const auto [end, error] = std::from_chars(word.begin(), word.end(), result);
  if (error != std::errc{} || end != word.end()) fail(quoted(word) + " is no number");
  return result;
}
template int64_t Fields::number(std::string_view) const;
template double Fields::number(std::string_view) const;

Value Fields::earlier_value(std::string_view word) const {
  const Value result = word.starts_with('%') ? number<int64_t>(word.substr(1)) : kNone;
  if (result < 0 || result >= std::ssize(origins_)) fail(quoted(word) + " names no earlier value");
  return result;
}

Value Fields::value(std::string_view word) { return operands_.emplace_back(earlier_value(word)); }

Values Fields::tensors(std::string_view name, int64_t count) {
  Values result;
  for (const std::string_view word : required_words(name, count)) {
    if (origins_[result.emplace_back(value(word))] == Origin::size) fail(quoted(name) + " must name tensors");
  }
  return result;
}

Values Fields::constants(std::string_view name, int64_t count) {
  Values result = tensors(name, count);
  if (std::ranges::any_of(result, [&](Value each) { return origins_[each] != Origin::constant; }))
    fail(quoted(name) + " must name constants");
  return result;
}

Numbers Fields::integers(std::string_view name, int64_t least) {
  Numbers result;
  for (const std::string_view word : words(name)) {
    if (result.emplace_back(number<int64_t>(word)) < least || result.back() > kLargestNumber)
      fail(quoted(name) + " is out of range");
  }
  return result;
}

int64_t Fields::integer(std::string_view name, int64_t least, std::optional<int64_t> otherwise) {
  const Numbers all = integers(name, least);
  if (all.empty() && otherwise) return *otherwise;
  if (all.size() != 1) fail(quoted(kind_) + " needs one number for " + quoted(name));
  return all[0];
}

// A question about a tensor's size does not read the tensor, and so keeps nothing from being fused.
SizeField Fields::size(std::string_view word) {
  if (!word.starts_with('%')) return {number<int64_t>(word)};
  const size_t dot = word.find('.');
  const Value of = earlier_value(word.substr(0, dot));
  measured_.push_back(of);
  if (is_size(of) != (dot == std::string_view::npos)) fail(quoted(word) + " is no size");
  return {is_size(of) ? 0 : number<int64_t>(word.substr(dot + 1)), of};
}

std::vector<SizeField> Fields::sizes(std::string_view name) {
  std::vector<SizeField> result;
  for (const std::string_view word : words(name)) result.push_back(size(word));
  return result;
}

std::optional<SizeField> Fields::optional_size(std::string_view name) {
  const std::vector<SizeField> all = sizes(name);
  if (all.size() > 1) fail(quoted(name) + " takes one item");
  return all.empty() ? std::nullopt : std::optional(all[0]);
}

Activation Fields::activation(const Words& words) const {
  if (words.size() != 3) fail("an activation is a name and two numbers");
  const auto found = activation_named(words[0], number<double>(words[1]), number<double>(words[2]));
  if (!found) fail("no activation is called " + quoted(words[0]));
  return *found;
}

Activation Fields::activation() { return has("activation") ? activation(words("activation")) : Activation{}; }

Dtype Fields::dtype() {
  const std::string_view word = required_words("dtype", 1)[0];
  const DtypeFacts* found = std::ranges::find(kDtypes, word, &DtypeFacts::name);
  if (found == std::end(kDtypes)) fail("no dtype is called " + quoted(word));
  return found->dtype;
}

int64_t Fields::choice(std::string_view name, std::initializer_list<std::string_view> choices) {
  const std::string_view word = required_words(name, 1)[0];
  const auto* found = std::ranges::find(choices, word);
  if (found == choices.end()) fail(quoted(name) + " cannot be " + quoted(word));
  return found - choices.begin();
}

Values Fields::finish() {
  if (!fields_.empty()) fail(quoted(fields_[0].first) + " is not a field of " + quoted(kind_));
  return std::move(operands_);
}

}  // namespace torch_ext::engine
