#pragma once

#include "ops/conv/packing.h"
#include "ops/half_floats.h"

namespace torch_ext {

// The panels of all of a filter's groups, numbered through.
class FilterPanels {
 public:
  template <class F>
  FilterPanels(const ProductKernels<F>& kernels, const ConvShape& shape, bool even = false)
      : panels_(kernels, shape.group_outputs(), even),
        groups_(shape.groups),
        group_inputs_(shape.group_inputs()),
        group_outputs_(shape.group_outputs()),
        lanes_(kernels.lanes) {}

  int64_t count() const { return groups_ * panels_.count(); }
  int64_t widest() const { return panels_.widest(); }
  int64_t padded_columns() const { return groups_ * panels_.padded_columns(); }
  int64_t group(int64_t panel) const { return groups_ == 1 ? 0 : panel / panels_.count(); }

  FilterColumns columns(int64_t panel) const {
    const Range columns = panels_.columns(within_group(panel));
    const int64_t first = group(panel) * group_outputs_;
    return {{first + columns.begin, first + columns.end}, panels_.width(within_group(panel))};
  }
  int64_t padded_begin(int64_t panel) const {
    return group(panel) * panels_.padded_columns() + panels_.columns(within_group(panel)).begin;
  }

  // The channels that a slice of panels reads and writes.
  Range inputs(Range slice) const {
    return {group(slice.begin) * group_inputs_, (group(slice.end - 1) + 1) * group_inputs_};
  }
  Range outputs(Range slice) const {
    return {columns(slice.begin).channels.begin, columns(slice.end - 1).channels.end};
  }

  int64_t vectors(Range slice) const { return ceil_div(outputs(slice).size(), lanes_); }

  // The first panel of a slice, and those after it that have its group and width: `most` at most.
  Range alike(Range slice, int64_t most) const {
    int64_t end = slice.begin + 1;
    while (end < smaller(slice.end, slice.begin + most) && group(end) == group(slice.begin) &&
           columns(end).width == columns(slice.begin).width) {
      ++end;
    }
    return {slice.begin, end};
  }

 private:
  int64_t within_group(int64_t panel) const { return panel - group(panel) * panels_.count(); }

  Panels panels_;
  int64_t groups_, group_inputs_, group_outputs_, lanes_;
};

// What follows `panel` in a thread that walks `slice` for box after box.
inline int64_t panel_after(int64_t panel, Range slice) { return panel + 1 < slice.end ? panel + 1 : slice.begin; }

// Up to this many threads had better each pack a panel than pass it from one core's cache to another's.
inline constexpr int64_t kPrivatePackings = 2;

enum class Keep : uint8_t {
  as_packed,
  searched,  // for NaNs and infinities
  narrow,    // in the filter's own 16 bits, which only a rearrangement fits
};

// Hands out packed panels of `depth` Weights for each column. A filter that is not kept, and whose
// panels a thread uses only once, is packed a panel at a time, straight into that thread's cache.
template <class Weight, class Pack>
class PanelWeights {
 public:
  PanelWeights(const Context& context, const Filter& filter, const PackingKey& key, const FilterPanels& panels,
               int64_t depth, bool used_once, Pack pack, Keep keep = Keep::as_packed)
      : context_(context), panels_(panels), depth_(depth), pack_(pack) {
    if (used_once && filter.kept == nullptr) return;
    const int64_t size = checked_product(panels.padded_columns(), depth);
    if constexpr (std::is_same_v<Weight, float>) {
      if (keep == Keep::narrow) {
        narrow_ = filter.narrow;
        packing_ = packed_filter<uint16_t>(context, filter, key, size, panels.count(),
                                           [&](int64_t panel, uint16_t* all) { pack_narrow(panel, all); });
        return;
      }
    }
    const auto pack_panel = [&](int64_t panel, Weight* all) { pack(panels.columns(panel), all + offset(panel)); };
    packing_ = packed_filter<Weight>(context, filter, key, size, panels.count(), pack_panel, keep == Keep::searched);
    packed_ = packing_.weights<Weight>();
  }

  int64_t scratch_size() const { return packed_ ? 0 : panels_.widest() * depth_; }

  const Weight* get(int64_t panel, const Scratch<Weight>& scratch) const {
    if (packed_) return packed_ + offset(panel);
    if (narrow_ == Dtype::other) {
      pack_(panels_.columns(panel), scratch.data());
    } else if constexpr (std::is_same_v<Weight, float>) {
      widen_matrix(context_, {packing_.weights<uint16_t>() + offset(panel), narrow_}, scratch.data(), 0, 1,
                   panels_.columns(panel).width * depth_);
    }
    return scratch.data();
  }

  const void* after(int64_t panel, Range slice) const {
    if (narrow_ != Dtype::other) return packing_.weights<uint16_t>() + offset(panel_after(panel, slice));
    return packed_ ? packed_ + offset(panel_after(panel, slice)) : nullptr;
  }

  bool known_finite() const { return packing_.known_finite; }

 private:
  int64_t offset(int64_t panel) const { return panels_.padded_begin(panel) * depth_; }

  void pack_narrow(int64_t panel, uint16_t* all) const {
    const int64_t size = panels_.columns(panel).width * depth_;
    const Scratch<float> floats(size);
    pack_(panels_.columns(panel), floats.data());
    std::transform(floats.data(), floats.data() + size, all + offset(panel),
                   [&](float x) { return narrow_ == Dtype::bfloat16 ? to_bfloat16(x) : to_float16(x); });
  }

  const Context& context_;
  const FilterPanels& panels_;
  int64_t depth_;
  Pack pack_;
  Packing packing_;
  const Weight* packed_ = nullptr;
  Dtype narrow_ = Dtype::other;
};

}  // namespace torch_ext
