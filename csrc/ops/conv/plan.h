// Chooses an algorithm. The choice is a pure function of the request: never of the threads or the layout.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/context.h"

namespace torch_ext {

enum class Algorithm : uint8_t { direct, depthwise, planar, dots, winograd };

// Of a volume, in one box of Winograd tiles. Those at its ends are transformed for the next box too.
inline constexpr int64_t kWinogradPlanes = 8;

struct Plan {
  Algorithm algorithm = Algorithm::direct;
  int tile = 0;     // in kWinogradTiles
  double cost = 0;  // estimated, in the time of one vector multiply
  bool int16 = false;
  bool bfloat16 = false;
  bool paired = false;
  bool saturating = false;
};

struct PlanRequest {
  ConvShape shape;
  int64_t lanes = 1;
  int64_t panel_vectors = 1;  // 4 with 32 registers
  int64_t unit = 1;           // channels in one multiply
  bool is_float32 = false;
  bool multiplies_wide = false;
  bool runs_on_xeon = false;
  bool skips_padding = false;
  unsigned winograd_tiles = 0;  // a bit for each of kWinogradTiles that may be used
  bool weights_kept = false;    // if not, packing is part of the cost
  const char* forced = nullptr;
  double pair_cost = 0;     // as in Target, if floats may be rounded to int16
  bool bfloat16 = false;    // floats may be rounded to it
  bool paired = false;      // or be multiplied in pairs
  bool saturating = false;  // bytes may be multiplied as SaturatingQuads
};

// Adjacent taps of a row are one run of memory, which matters where channels are few.
inline int64_t taps_per_run(const ConvShape& shape) {
  const Window& across = shape.axes[kWidth];
  return shape.groups == 1 && across.dilation == 1 && across.stride <= across.taps ? across.taps : 1;
}

inline bool is_pointwise(const Window& w) {
  return w.taps == 1 && w.stride == 1 && w.padding == 0 && w.input == w.output;
}

inline bool is_pointwise(const ConvShape& shape) {
  return shape.groups == 1 && std::ranges::all_of(shape.axes, [](const Window& w) { return is_pointwise(w); });
}

Plan plan_convolution(const PlanRequest& request);

const char* algorithm_name(const Plan& plan);
std::vector<const char*> algorithm_names();

// The algorithm of the calling thread's latest convolution, for tests and benchmarks.
const char*& latest_algorithm();

}  // namespace torch_ext
