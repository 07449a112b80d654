// Rearranges plain weights so that a vector holds one weight of adjacent output channels.
#pragma once

#include <algorithm>
#include <cmath>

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

// Turns `depth` rows of whole numbers, or of floats that become bfloat16, into rows of units: [depth / kUnit, rounded
// up][width][kUnit].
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

// With no early exit, so that it runs on vectors.
template <class Weight>
bool all_finite(const Weight* weights, int64_t count) {
  int others = 0;
  for (int64_t i = 0; i < count; ++i) others |= !std::isfinite(weights[i]);
  return others == 0;
}

// A whole packed filter: the one that is kept, or else one that lasts for this call.
// pack_part(part, weights) fills its share of the `size` elements. With `search`, it finds out if all are finite.
template <class Weight, class PackPart>
Packing packed_filter(const Context& context, const Filter& filter, PackingKey key, int64_t size, int64_t parts,
                      const PackPart& pack_part, bool search = false) {
  const int64_t bytes = checked_product(size, sizeof(Weight));
  const auto make = [&] {
    Buffer buffer = filter.kept != nullptr ? make_buffer(bytes) : Buffer(allocate_block(bytes), recycle_block);
    auto* const weights = static_cast<Weight*>(buffer.get());
    context.threads.worth(static_cast<double>(size) / 2).split(parts, [&](Range range) {
      for (int64_t part = range.begin; part < range.end; ++part) pack_part(part, weights);
    });
    return Packing{buffer, bytes, search && all_finite(weights, size)};
  };
  key.part = filter.part;
  key.region = filter.region;
  return filter.kept != nullptr ? filter.kept->packing(key, make) : make();
}

}  // namespace torch_ext
