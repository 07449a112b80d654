// Rearranges plain weights so that a vector holds one weight of adjacent output channels.
#pragma once

#include <algorithm>

#include "base/memory.h"
#include "ops/conv/packed_weights.h"
#include "ops/conv/problem.h"
#include "ops/copy.h"

namespace torch_ext {

// Some output channels of a filter, padded with zeros to `width`.
struct FilterColumns {
  Range channels;
  int64_t width = 0;
};

// Writes the weights of `inputs` (within the group), less their zero points, as [tap][input][width].
template <class F>
void read_filter(const Context& context, const ConvShape& shape, const Filter& filter, FilterColumns columns,
                 Range inputs, typename F::Real* to);

// Turns `depth` rows of whole numbers into rows of units: [depth / kUnit, rounded up][width][kUnit].
template <class F>
void interleave_units(const float* from, int64_t depth, int64_t width, typename F::Weight* to);

// Writes [run][unit of depth][width][kUnit], where a run is `run_taps` taps of all the group's inputs.
template <class F>
void pack_runs(const Context& context, const ConvShape& shape, const Filter& filter, FilterColumns columns,
               int64_t run_taps, typename F::Weight* to);

// The number of Weights that pack_runs writes for each column.
template <class F>
int64_t packed_depth(const ConvShape& shape, int64_t run_taps) {
  return shape.taps() / run_taps * round_up(run_taps * shape.group_inputs(), F::kUnit);
}

// A whole packed filter: the one that is kept, or else one that lasts for this call.
// pack_part(part, weights) fills its share of the `size` elements.
template <class Weight, class PackPart>
Buffer packed_filter(const Context& context, const Filter& filter, PackingKey key, int64_t size, int64_t parts,
                     const PackPart& pack_part) {
  const int64_t bytes = checked_product(size, sizeof(Weight));
  const auto make = [&] {
    Buffer buffer = filter.kept != nullptr ? make_buffer(bytes) : Buffer(allocate_block(bytes), recycle_block);
    context.threads.worth(static_cast<double>(size) / 2).split(parts, [&](Range range) {
      for (int64_t part = range.begin; part < range.end; ++part) pack_part(part, static_cast<Weight*>(buffer.get()));
    });
    return buffer;
  };
  key.part = filter.part;
  return filter.kept != nullptr ? filter.kept->get(key, bytes, make) : make();
}

}  // namespace torch_ext
