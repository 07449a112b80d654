#include "ops/conv/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/conv/padded_taps.h"
#include "ops/conv/winograd_tiling.h"
#include "ops/pairing/pairing.h"
#include "ops/rounding/rounding.h"

namespace torch_ext {
namespace {

// Costs, for one vector, in the time of one vector multiply. The sweep benchmark shows where they mislead.
constexpr double kCopyCost = 3;
constexpr double kTransposeCost = 7;
constexpr double kFinishCost = 4;
constexpr double kPartialFinishCost = 3;  // more, where channels do not fill the vector
constexpr double kTransformCost = 5;      // for each point of a Winograd tile, in or out
constexpr double kStreamCost = 10;        // a weight from beyond L2; twice that beside wide multipliers
constexpr double kXeonStreamCost = 30;    // the same, from L3 or from memory
constexpr double kSlowTransformCost = 9;  // of a float point with 16 registers or wide multipliers; any on a Xeon
constexpr double kTileStagingCost = 14;   // with 16 registers, of staging a pixel and of searching it for outliers
constexpr double kWideStagingCost = 5;    // the same with 32; twice that beside wide multipliers
constexpr double kGatherCost = 56;        // the same, element by element
constexpr double kUnalignedCost = 2;
constexpr double kNarrowPanelCost = 1.2;  // a multiply that needs a broadcast of its own
constexpr double kHalfPanelCost = 0.75;   // of up to 8 columns in 16 lanes, which take two units at once
constexpr double kLaneSumCost = 3;
constexpr double kPixelCost = 16;     // of finishing a pixel on its own
constexpr double kTileStartCost = 3;  // for each accumulator

constexpr double kRoundCost = 8;        // of a vector of inputs, to int16
constexpr double kSectionCost = 6;      // of finding the step of a rounded section
constexpr double kUnroundCost = 3;      // for each accumulator and section
constexpr double kCallCost = 200;       // of one product of a Winograd point and a panel, however small
constexpr double kGroupCallCost = 300;  // the same, where it reads only a part of each row

// Of Winograd over its estimate, for a group or a signal of one vector, or for half a vector of inputs.
constexpr double kNarrowCost = 1.3;

constexpr double kPairedStartRows = 8;  // the time in which weights reach L1, which pairs cannot hide
// Pairs take more instructions, and so lose a tenth while another thread shares the core. They must gain enough alone.
constexpr double kSharedCoreCost = 1.06;
constexpr double kFewestPairedWeights = 128 << 10;

constexpr double kSaturatingCost = 1.6;  // of a multiply of quads, in those of widened pairs
constexpr double kSearchCost = 4;        // of a vector of quads, for those that may saturate
constexpr double kRunSearchCost = 12;
constexpr double kLossStartCost = 1.5;  // for each accumulator

constexpr double kMatrixCost = 80;        // of multiplying two matrix registers, with their loads
constexpr double kMatrixStartCost = 300;  // for each register of sums

constexpr double kCachedShare = 0.5;           // of L2, for weights that stay there
constexpr double kMostCachedBytes = 24 << 20;  // of weights that a shared L3 keeps
constexpr double kUncachedCost = 1.5;          // of streaming more than that
constexpr double kImpossible = std::numeric_limits<double>::infinity();

// The sizes that costs are made of, as doubles.
struct Work {
  Work(const PlanRequest& request, bool int16)
      : int16(int16),
        lanes(static_cast<double>(request.lanes)),
        groups(static_cast<double>(request.shape.groups)),
        taps(static_cast<double>(request.shape.taps())),
        pixels(static_cast<double>(volume(request.shape.outputs()))),
        inputs(static_cast<double>(request.shape.group_inputs())),
        outputs(static_cast<double>(request.shape.group_outputs())),
        units(std::ceil(inputs / static_cast<double>(request.unit)) * (int16 ? 0.5 : 1)),
        vectors(std::ceil(outputs / lanes)),
        multiply((lanes == 16 && outputs <= 8 ? kHalfPanelCost
                  : vectors == 1              ? kNarrowPanelCost
                                              : 1) *
                 (int16 ? request.pair_cost : 1)),
        finish(kFinishCost * vectors + (request.shape.group_outputs() % request.lanes != 0 ? kPartialFinishCost : 0)) {}

  // Of rounding a run of floats, and of what each product with it takes beside its multiplies.
  double rounding(double length) const {
    return int16 ? std::ceil(length / (2 * lanes)) * 2 * kRoundCost + sections(length) * kSectionCost : 0;
  }
  double unrounding(double length) const { return int16 ? sections(length) * vectors * kUnroundCost : 0; }
  static double sections(double length) { return static_cast<double>(Sections(static_cast<int64_t>(length)).count()); }

  bool int16;
  double lanes, groups, taps, pixels;
  double inputs, outputs, units, vectors;  // of one group
  double multiply, finish;
};

// Reading `weights` vectors once.
double fetch_cost(const PlanRequest& request, const Work& work, double weights) {
  const double bytes = weights * work.lanes * sizeof(float);
  if (bytes <= static_cast<double>(share_of_l2(kCachedShare))) return 0;
  if (request.runs_on_xeon) return weights * kXeonStreamCost;
  return weights * kStreamCost * (request.multiplies_wide ? 2 : 1) * (bytes > kMostCachedBytes ? kUncachedCost : 1);
}

// Multiplying `rows` by `weights` vectors, which arrive while earlier ones are multiplied.
double product_cost(const PlanRequest& request, const Work& work, double rows, double weights) {
  const double multiplies = rows * weights * work.multiply;
  const double fetch = fetch_cost(request, work, weights);
  const double plain_weights = work.groups * work.taps * work.inputs * work.vectors;
  // Transformed weights outgrow the cache, so they are written out as well as read back.
  const double packing = request.weights_kept ? 0
                                              : plain_weights * kTransposeCost + weights * kTransformCost +
                                                    (weights > plain_weights ? fetch : 0);
  return std::max(multiplies, fetch) + std::min(multiplies, fetch) / 4 + packing;
}

// `share` scales the time of its multiplies.
double direct_cost(const PlanRequest& request, const Work& work, double share = 1) {
  const auto run_taps = static_cast<double>(taps_per_run(request.shape));
  const double run = run_taps * work.inputs;
  return product_cost(request, work, work.pixels * share, work.groups * work.taps * work.units * work.vectors) +
         work.pixels * work.taps / run_taps * (work.rounding(run) + work.unrounding(run)) +
         work.pixels * work.groups * (work.finish + work.vectors * kTileStartCost);
}

double paired_cost(const PlanRequest& request, const Work& work) {
  const auto run_taps = static_cast<double>(taps_per_run(request.shape));
  const double vectors = work.taps / run_taps * std::ceil(run_taps * work.inputs / work.lanes);
  const double repeats = work.outputs * work.taps > work.pixels ? 2 : 1;  // threads then share the rows
  const bool is_small = work.taps * work.inputs * work.outputs < kFewestPairedWeights;
  if (is_small && request.forced != algorithm_name({.paired = true})) return kImpossible;
  return kSharedCoreCost * (direct_cost(request, work, kPairedProductCost + kPairedStartRows / work.pixels) +
                            work.pixels * (repeats * pairing_cost(vectors) + work.vectors * kUnroundCost));
}

// `work` is that of widened pairs, whose weights are twice as large.
double saturating_cost(const PlanRequest& request, Work work) {
  const auto run_taps = static_cast<double>(taps_per_run(request.shape));
  const double runs = work.taps / run_taps, run_units = std::ceil(run_taps * work.inputs / 4);
  work.units = run_units / run_taps;
  work.multiply *= kSaturatingCost;
  const double search = runs * (std::ceil(run_units / work.lanes) * kSearchCost + kRunSearchCost);
  const double widening = std::ceil(work.inputs / work.lanes) * kCopyCost / 2;  // which pairs need
  return direct_cost(request, work) + work.pixels * (search + work.vectors * kLossStartCost - widening);
}

// A matrix register is 16 pixels by 32 inputs, however few of those there are.
double bfloat16_cost(const PlanRequest& request, const Work& work) {
  // The last pair of an odd run would take a neighbour's NaN.
  if (taps_per_run(request.shape) * request.shape.group_inputs() % 2 != 0 || work.inputs == 0) return kImpossible;
  const double steps = std::ceil(work.taps * work.inputs / 32);
  const double multiplies = std::ceil(work.pixels / 16) * work.vectors * (steps * kMatrixCost + kMatrixStartCost);
  return work.groups * (multiplies + work.pixels * (work.finish + std::ceil(work.inputs / work.lanes) * kCopyCost)) +
         fetch_cost(request, work, work.groups * steps * 16 * work.vectors);
}

double depthwise_cost(const PlanRequest& request, const Work& work) {
  const ConvShape& shape = request.shape;
  const int64_t size = shape.group_inputs();
  const int64_t step = request.unit == 4 && size > 1 ? 4 : 1;
  if (shape.in_channels != shape.out_channels || shape.in_channels < request.lanes) return kImpossible;
  if (request.lanes % size != 0 || size % step != 0 || (size == request.lanes && request.unit > 1)) return kImpossible;
  const double steps = work.taps * static_cast<double>(size) / static_cast<double>(step);
  const double rows_share =
      (1 + 1 / static_cast<double>(request.unit)) / 2;  // an integer multiply takes several filter rows
  // The usual grouped filter loads each input once for three taps, and a whole vector's group needs no shuffle.
  const Window& across = shape.axes[kWidth];
  const bool shares_loads = across.taps == 3 && across.stride <= 2 && across.dilation == 1;
  const double grouped_step = (shares_loads ? 1 : 1.5) + (size < request.lanes ? 0.25 : 0);
  return work.pixels * std::ceil(work.groups * work.inputs / work.lanes) *
         (steps * (size > 1 ? grouped_step : rows_share) + kFinishCost);
}

double planar_cost(const PlanRequest& request, const Work& work) {
  const Window& across = request.shape.axes[kWidth];
  const auto width = static_cast<double>(across.output);
  const double vectors = work.pixels / width * std::ceil(width / work.lanes);
  // At a stride, each tap is gathered one element at a time.
  const double staging = across.stride > 1 ? work.lanes * work.taps / 2 : 2 * kTransposeCost;
  const double step =
      std::max(work.outputs, kUnalignedCost * std::ceil(work.outputs / 4)) * (width > work.lanes ? 1.2 : 2);
  return work.groups * vectors *
             (work.units * (work.taps * step + staging) + work.outputs * (kFinishCost + 3 * kTransposeCost)) +
         fetch_cost(request, work, work.groups * work.taps * work.units * work.outputs / work.lanes);
}

double dots_cost(const PlanRequest& request, const Work& work) {
  constexpr double kLongestSum = 2048;  // vectors, which are not added in chunks
  const auto run_taps = static_cast<double>(taps_per_run(request.shape));
  const double runs = work.taps / run_taps;
  const double steps = runs * std::ceil(run_taps * work.inputs / work.lanes);
  if (work.groups != 1 || work.outputs > kDotsColumns || steps > kLongestSum) return kImpossible;
  // Plain calls usually bring planes, which this has to transpose.
  const double staging = std::ceil(work.inputs / work.lanes) * (request.weights_kept ? kCopyCost : 3 * kTransposeCost);
  return work.pixels *
         (steps * std::max(work.outputs, kUnalignedCost) + runs + staging + work.outputs * kLaneSumCost + kPixelCost);
}

double winograd_cost(const PlanRequest& request, const Work& work, const WinogradTile& tile) {
  constexpr double kFewestStridedInputs = 128;
  const ConvShape& shape = request.shape;
  const Window& depth = shape.axes[kDepth];
  if (depth.stride != 1 || depth.dilation != 1) return kImpossible;
  auto tiles = static_cast<double>(shape.axes[kBatch].output * depth.output);
  auto pieces = static_cast<double>(depth.taps);
  double transformed = tiles * (1 + (pieces - 1) / static_cast<double>(smaller(depth.output, kWinogradPlanes)));
  double phases = 1;
  for (const int axis : {kHeight, kWidth}) {
    const Window& window = shape.axes[axis];
    const WinogradAxis& piece = axis == kHeight ? tile.vertical : tile.horizontal;
    const bool makes_cells = request.unit == 1 && shape.groups == 1 && window.dilation == 1;
    if (window.stride > 1 && (!makes_cells || window.stride >= window.taps)) return kImpossible;
    const int64_t count = ceil_div(window.taps, piece.taps * window.stride);
    if (count > 1 && piece.outputs != piece.taps) return kImpossible;
    if (piece.taps > 1 && window.taps == 1) return kImpossible;
    // At a stride so small a filter saves only a third of the multiplies. Inside a network that seldom pays.
    if (window.stride > 1 && piece.taps == 2 && (request.multiplies_wide || work.inputs < kFewestStridedInputs) &&
        request.forced != tile.name)
      return kImpossible;
    const int64_t axis_phases = smaller(window.dilation, window.output);
    const int64_t per_phase = ceil_div(ceil_div(window.output, window.dilation), piece.outputs);
    tiles *= static_cast<double>(axis_phases * per_phase);
    transformed *= static_cast<double>(axis_phases * (per_phase + count - 1));
    pieces *= static_cast<double>(count);
    phases *= static_cast<double>(axis_phases);
  }
  const double points = tile.points();
  const auto cell_height = static_cast<double>(shape.axes[kHeight].stride);
  const double cell_row = work.units * (work.int16 ? 2 : 1) * static_cast<double>(shape.axes[kWidth].stride);
  const double weights = work.groups * points * pieces * cell_height * cell_row * work.vectors / (work.int16 ? 2 : 1);
  const double run = cell_height * cell_row;
  const double cell = cell_height * static_cast<double>(shape.axes[kWidth].stride);
  const double input_vectors = cell_height * std::ceil(work.groups * cell_row / work.lanes);
  const bool spills = request.unit == 1 && request.panel_vectors < 4;
  // Each phase fetches the weights again. With 16 registers, no more of that is hidden than its multiplies last.
  const double fetch = fetch_cost(request, work, weights);
  const double share = !spills && request.weights_kept ? 7.0 / 8 : 3.0 / 4;
  const double hidden = share * (spills ? std::min(fetch, tiles / phases * weights * work.multiply) : fetch);
  const double refetch = (phases - 1) * (fetch - hidden);
  const double calls =
      work.groups * phases * points * std::ceil(work.vectors / static_cast<double>(request.panel_vectors));
  const bool is_wide = request.unit == 1 && request.multiplies_wide;
  const double transform = spills || is_wide || request.runs_on_xeon ? kSlowTransformCost : kTransformCost;
  // Phases are gathered pixel by pixel and, from the planes that a plain call usually has, element by element.
  const double staging = request.unit > 1                      ? 0
                         : phases > 1 && !request.weights_kept ? kGatherCost
                         : spills                              ? kTileStagingCost * (phases > 1 ? 2 : 1)
                                                               : kWideStagingCost * (is_wide ? 2 : 1);
  const double live = work.int16 ? 1 : WinogradTiling(shape, tile).live_share();
  return product_cost(request, work, tiles * live, weights) + refetch +
         calls * (shape.groups == 1 ? kCallCost : kGroupCallCost) +
         points * (transformed * work.rounding(run) + tiles * pieces * work.unrounding(run)) +
         transformed * input_vectors * points * (transform + kCopyCost / 2) +
         tiles * work.groups * work.vectors * points * (transform + kTileStartCost) +
         work.pixels * work.groups * (work.finish + staging * (work.vectors + cell * work.inputs / work.lanes));
}

}  // namespace

Plan plan_convolution(const PlanRequest& request) {
  Plan best{Algorithm::direct, 0, kImpossible};
  const auto consider = [&](Plan plan) {
    if (request.forced == algorithm_name(plan) && plan.cost != kImpossible) plan.cost = plan.int16 ? -1 : 0;
    if (plan.cost < best.cost) best = plan;
  };
  const auto consider_products = [&](const Work& work) {
    const double share =
        request.skips_padding && !work.int16 ? share_inside(request.shape, tap_cells(request.shape, request.unit)) : 1;
    consider({Algorithm::direct, 0, direct_cost(request, work, share), work.int16});
    const bool is_thin_signal = request.shape.taps() == request.shape.axes[kWidth].taps && work.vectors == 1;
    const bool is_narrow = work.inputs <= (work.groups > 1 || is_thin_signal ? work.lanes : work.lanes / 2);
    const double scale = request.is_float32 && is_narrow ? kNarrowCost : 1;
    for (int tile = 0; tile < kWinogradTileCount; ++tile) {
      if ((request.winograd_tiles >> tile & 1) != 0)
        consider({Algorithm::winograd, tile, scale * winograd_cost(request, work, kWinogradTiles[tile]), work.int16});
    }
  };
  const Work work(request, false);
  consider_products(work);
  consider({Algorithm::depthwise, 0, depthwise_cost(request, work)});
  consider({Algorithm::planar, 0, planar_cost(request, work)});
  if (request.is_float32) consider({Algorithm::dots, 0, dots_cost(request, work)});
  if (request.bfloat16) consider({Algorithm::direct, 0, bfloat16_cost(request, work), false, true});
  if (request.paired && request.shape.groups == 1 && request.shape.in_channels > 0 && request.shape.out_channels > 0)
    consider({.cost = paired_cost(request, work), .paired = true});
  if (request.saturating && request.shape.groups == 1 && request.shape.in_channels > 0)
    consider({.cost = saturating_cost(request, work), .saturating = true});
  if (request.pair_cost > 0 && request.shape.groups == 1 && request.shape.in_channels > 0)
    consider_products({request, true});
  return best;
}

const char* algorithm_name(const Plan& plan) {
  static constexpr const char* kNames[] = {"direct", "depthwise", "planar", "dots"};
  if (plan.paired) return "paired direct";
  if (plan.saturating) return "unwidened direct";
  if (plan.bfloat16) return "bfloat16 direct";
  return plan.algorithm == Algorithm::winograd ? kWinogradTiles[plan.tile].name
                                               : kNames[static_cast<int>(plan.algorithm)];
}

std::vector<const char*> algorithm_names() {
  std::vector<const char*> names;
  for (const Algorithm algorithm : {Algorithm::direct, Algorithm::depthwise, Algorithm::planar, Algorithm::dots}) {
    names.push_back(algorithm_name({algorithm}));
  }
  for (int tile = 0; tile < kWinogradTileCount; ++tile) names.push_back(algorithm_name({Algorithm::winograd, tile}));
  names.push_back(algorithm_name({.paired = true}));
  names.push_back(algorithm_name({.saturating = true}));
  return names;
}

const char*& latest_algorithm() {
  thread_local const char* name = "";
  return name;
}

}  // namespace torch_ext
