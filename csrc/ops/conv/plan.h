// Chooses an algorithm. The choice is a pure function of the request: never of the threads or the layout.
#pragma once

#include <vector>

#include "ops/context.h"

namespace torch_ext {

enum class Algorithm : uint8_t { direct, depthwise, planar, winograd };

// Of a volume, in one box of Winograd tiles. Those at its ends are transformed for the next box too.
inline constexpr int64_t kWinogradPlanes = 8;

struct Plan {
  Algorithm algorithm = Algorithm::direct;
  int tile = 0;     // in kWinogradTiles
  double cost = 0;  // estimated, in the time of one vector multiply
};

struct PlanRequest {
  ConvShape shape;
  int64_t lanes = 1;
  int64_t panel_vectors = 1;  // 4 with 32 registers
  int64_t unit = 1;           // channels in one multiply
  bool multiplies_wide = false;
  int winograd_tiles = 0;     // how many of kWinogradTiles may be used
  bool weights_kept = false;  // if not, packing is part of the cost
  const char* forced = nullptr;
};

Plan plan_convolution(const PlanRequest& request);

const char* algorithm_name(const Plan& plan);
std::vector<const char*> algorithm_names();

// The algorithm of the calling thread's latest convolution, for tests and benchmarks.
const char*& latest_algorithm();

}  // namespace torch_ext
