#include "ops/conv/padded_taps.h"

namespace torch_ext {
namespace {

constexpr double kLargestShare = 0.96;    // of the products, where the smaller tiles still pay
constexpr double kRealSaving = 0.7;       // of the time of the skipped products, since the others run in smaller tiles
constexpr int64_t kFewestCellPixels = 4;  // a tile of fewer rows waits for its weights
constexpr int64_t kLeastDepth = 128;      // in units; shorter sums would not pay for sorting the pixels

// The outputs whose taps all meet the image.
Range interior_of(const Window& w) {
  return indices_inside(-w.padding, w.stride, w.output, w.input - (w.taps - 1) * w.dilation);
}

Range overlap(Range a, Range b) { return {larger(a.begin, b.begin), smaller(a.end, b.end)}; }

double share_of(const ConvShape& shape, const std::vector<TapCell>& cells) {
  const auto work = [](const Band& band) { return static_cast<double>(band.outputs.size() * band.taps.size()); };
  const auto all = [&](const Window& w) { return work({{0, w.output}, {0, w.taps}}); };
  double sum = 0;
  for (const TapCell& cell : cells) sum += work(cell.down) * work(cell.across);
  return sum / all(shape.axes[kHeight]) / all(shape.axes[kWidth]);
}

}  // namespace

std::vector<Band> bands_of(const Window& w) {
  std::vector<Band> bands;
  for (int64_t output = 0; output < w.output; output = bands.back().outputs.end) {
    const Range taps = indices_inside(output * w.stride - w.padding, w.dilation, w.taps, w.input);
    if (bands.empty() || bands.back().taps != taps) bands.push_back({{output, output}, taps});
    bands.back().outputs.end = taps.size() == w.taps ? interior_of(w).end : output + 1;
  }
  return bands;
}

std::vector<TapCell> tap_cells(const ConvShape& shape, int64_t unit, int64_t longest_chunk) {
  const Window& down = shape.axes[kHeight];
  const Window& across = shape.axes[kWidth];
  const auto inner_share = [](const Window& w) {
    return static_cast<double>(interior_of(w).size()) / static_cast<double>(w.output);
  };
  if (shape.axes[kDepth].taps != 1 || shape.taps() * shape.group_inputs() < kLeastDepth * unit) return {};
  if (inner_share(down) * inner_share(across) > kLargestShare) return {};
  // The kernel reads a chunk's weights without gaps, so it can leave out columns only from a chunk of one run.
  const bool skips_columns = down.taps == 1 || 2 * taps_per_run(shape) * shape.group_inputs() > longest_chunk * unit;
  const std::vector<Band> columns = skips_columns ? bands_of(across) : std::vector<Band>{};
  // Left edges, whole lines and right edges: in that order, most neighbours need the same part of a chunk.
  std::vector<TapCell> cells, middle, right;
  for (const Band& lines : bands_of(down)) {
    const auto is_edge = [&](const Band& band) {
      return band.taps.size() < across.taps && lines.outputs.size() * band.outputs.size() >= kFewestCellPixels;
    };
    Range rest{0, across.output};
    for (auto band = columns.begin(); band != columns.end() && is_edge(*band); rest.begin = band++->outputs.end)
      cells.push_back({lines, *band});
    for (auto band = columns.rbegin(); band != columns.rend() && rest.size() > 0 && is_edge(*band);
         rest.end = band++->outputs.begin)
      right.push_back({lines, *band});
    if (rest.size() == 0) continue;
    if (lines.outputs.size() * rest.size() < kFewestCellPixels) return {};
    middle.push_back({lines, {rest, {0, across.taps}}});
  }
  cells.insert(cells.end(), middle.begin(), middle.end());
  cells.insert(cells.end(), right.rbegin(), right.rend());
  if (share_of(shape, cells) > kLargestShare) cells.clear();
  return cells;
}

double share_inside(const ConvShape& shape, const std::vector<TapCell>& cells) {
  return cells.empty() ? 1 : 1 - kRealSaving * (1 - share_of(shape, cells));
}

CellRows::CellRows(const ConvShape& shape, const std::vector<TapCell>& cells, const Box& box)
    : shape_(shape), pixels_(volume(extents_of(box))), groups_(std::ssize(cells)), parts_(std::ssize(cells)) {
  const Extents strides = dense_strides(extents_of(box), 1);
  int64_t rows = 0;
  for (const TapCell& cell : cells) {
    const Range lines = overlap(cell.down.outputs, box[kHeight]), columns = overlap(cell.across.outputs, box[kWidth]);
    if (lines.size() <= 0 || columns.size() <= 0) continue;
    const Extents extents{box[kBatch].size(), box[kDepth].size(), lines.size(), columns.size()};
    const Extents corner{0, 0, lines.begin - box[kHeight].begin, columns.begin - box[kWidth].begin};
    list_offsets(extents, strides, offset_of(corner, strides), &pixels_[rows]);
    rows += volume(extents);
    groups_[count_++] = {&cell, rows};
  }
}

NeededRuns CellRows::needed(const TapCell& cell, const NeededRuns& chunk, int64_t unit) const {
  const int64_t run_taps = taps_per_run(shape_), line_runs = shape_.axes[kWidth].taps / run_taps;
  const Range lines = cell.down.taps, columns = cell.across.taps;
  if (lines.size() == 0 || columns.size() == 0) return {};
  const Range runs = overlap(chunk.runs, {lines.begin * line_runs + columns.begin / run_taps,
                                          (lines.end - 1) * line_runs + ceil_div(columns.end, run_taps)});
  if (runs.size() <= 0) return {};
  Range depth = chunk.depth;
  if (runs.size() == 1) {
    const int64_t first_tap = runs.begin % line_runs * run_taps, inputs = shape_.group_inputs();
    depth = overlap(depth, {larger(0, columns.begin - first_tap) * inputs / unit * unit,
                            round_up(larger(0, columns.end - first_tap) * inputs, unit)});
    if (depth.size() <= 0) return {};
  }
  return {{runs.begin - chunk.runs.begin, runs.end - chunk.runs.begin},
          {depth.begin - chunk.depth.begin, depth.end - chunk.depth.begin}};
}

std::span<const CellRows::Part> CellRows::parts_of(const NeededRuns& chunk, int64_t unit) const {
  int64_t parts = 0;
  for (int64_t index = 0, first = 0; index < count_; first = groups_[index++].end) {
    const NeededRuns runs = needed(*groups_[index].cell, chunk, unit);
    if (parts == 0 || parts_[parts - 1].needed != runs) parts_[parts++] = {{first, first}, runs};
    parts_[parts - 1].rows.end = groups_[index].end;
  }
  return {parts_.data(), static_cast<size_t>(parts)};
}

}  // namespace torch_ext
