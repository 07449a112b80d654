#include "engine/operators/concat.h"

#include "engine/operators/slice.h"

namespace torch_ext::engine {
namespace {

const Registration<Concat> kConcat("concat");

}  // namespace

Sizes Concat::joined_sizes(const Shapes& shapes) const {
  Sizes sizes = shapes[inputs_[0]].sizes;
  const int64_t axis = shapes.axis_of(shapes[inputs_[0]], axis_);
  Size total = 0;
  for (const Value input : inputs_) {
    const Shape& part = shapes[input];
    if (part.rank() == sizes.size()) sizes[axis] = part.sizes[axis];
    shapes.require_like("each input", part, {part.dtype, sizes});
    total = total + sizes[axis];
  }
  sizes[axis] = total;
  return sizes;
}

Shape Concat::infer(const Shapes& shapes) const {
  const Shape& first = shapes[inputs_[0]];
  for (const Value input : inputs_)
    shapes.require(shapes[input].dtype == first.dtype, "its inputs differ in dtype: ", first, " and ", shapes[input]);
  return {first.dtype, joined_sizes(shapes)};
}

// It lies as its largest part does, of those that a kernel could write into it.
Dims Concat::strides(const Planner& planner, Value own) const {
  const Value model = std::ranges::max(inputs_, {}, [&](Value part) {
    return std::pair(planner.source(part).origin == Origin::computed, planner[part].elements());
  });
  const bool is_broadcast = std::ranges::count(planner[model].strides, 0) > 0;
  return is_broadcast ? Operator::strides(planner, own) : planner.strides_in(own, planner[model].order());
}

// An earlier concatenation of its first parts, as in a dense block, whose layers each read all that came before.
const Concat* Concat::longest_prefix(const Planner& planner) const {
  const Concat* longest = nullptr;
  for (const Operator* reader : planner.source(inputs_[0]).readers) {
    const auto* other = dynamic_cast<const Concat*>(reader);
    if (other == nullptr || other->result >= result) continue;
    const Values& parts = other->inputs_;
    if (parts.size() > (longest != nullptr ? longest->inputs_.size() : 1) && parts.size() < inputs_.size() &&
        std::equal(parts.begin(), parts.end(), inputs_.begin()) && other->only_joins(planner) &&
        planner.axis_of(other->result, other->axis_) == planner.axis_of(result, axis_))
      longest = other;
  }
  return longest;
}

// The value that may be made in a part's place: the part, or one whose slices all follow each other from there on.
Value Concat::guest(const Planner& planner, size_t part) const {
  const auto slice_at = [&](size_t index) {
    return dynamic_cast<const Slice*>(planner.source(inputs_[index]).producer);
  };
  if (slice_at(part) == nullptr) return inputs_[part];
  const Value whole = slice_at(part)->input;
  const int64_t axis = planner.axis_of(result, axis_);
  int64_t covered = 0;
  for (; part < inputs_.size() && covered < planner[whole].sizes[axis]; ++part) {
    const Slice* slice = slice_at(part);
    if (slice == nullptr || slice->input != whole || slice->start_along(planner, axis) != covered) break;
    covered += planner[inputs_[part]].sizes[axis];
  }
  return covered > 0 && covered == planner[whole].sizes[axis] ? whole : kNone;
}

void Concat::invite_operands(Planner& planner) const {
  const Concat* const prefix = longest_prefix(planner);
  if (prefix != nullptr) planner.invite(prefix->result, *this);
  for (size_t part = prefix != nullptr ? prefix->inputs_.size() : 0; part < inputs_.size(); ++part) {
    if (const Value value = guest(planner, part); value != kNone) planner.invite(value, *this);
  }
}

std::optional<Tensor> Concat::place_for(Planner& planner, Value value) const {
  const int64_t axis = planner.axis_of(result, axis_);
  if (const Concat* prefix = longest_prefix(planner); prefix != nullptr && prefix->result == value)
    return planner.write(result).sliced(axis, 0, planner[value].sizes[axis]);
  int64_t start = 0;
  for (size_t part = 0; part < inputs_.size(); start += planner[inputs_[part++]].sizes[axis]) {
    if (guest(planner, part) == value) return planner.write(result).sliced(axis, start, planner[value].sizes[axis]);
  }
  return std::nullopt;  // it was invited at other sizes
}

void Concat::prepare(Planner& planner) const {
  if (inputs_.size() == 1) return planner.set_view(result, planner.read(inputs_[0]));
  const int64_t axis = planner.axis_of(result, axis_);
  int64_t start = 0;
  for (const Value input : inputs_) {
    const Tensor& part = planner.read(input);
    planner.copy(part, planner.write(result).sliced(axis, start, part.sizes[axis]));
    start += part.sizes[axis];
  }
}

}  // namespace torch_ext::engine
