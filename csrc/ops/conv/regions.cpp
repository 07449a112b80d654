#include "ops/conv/regions.h"

namespace torch_ext {
namespace {

constexpr int64_t kMostTaps = 3;  // along an axis; each region packs its own copy of the taps that it uses

struct Stretch {
  Range outputs, taps;
};

std::vector<Stretch> stretches_of(const Window& window) {
  std::vector<Stretch> stretches;
  for (int64_t output = 0; output < window.output; ++output) {
    const Range taps =
        indices_inside(output * window.stride - window.padding, window.dilation, window.taps, window.input);
    if (taps.size() == 0) return {};
    if (stretches.empty() || stretches.back().taps.begin != taps.begin || stretches.back().taps.end != taps.end)
      stretches.push_back({{output, output}, taps});
    ++stretches.back().outputs.end;
  }
  return stretches;
}

template <class Weight>
void crop(ConvRegion& region, int axis, const Stretch& stretch, const Layout& output) {
  Window& window = region.shape.axes[axis];
  window.padding -= stretch.outputs.begin * window.stride + stretch.taps.begin * window.dilation;
  window.output = stretch.outputs.size();
  window.taps = stretch.taps.size();
  if (window.taps == 1) window.dilation = 1;
  Filter& filter = region.filter;
  filter.skip<Weight>(stretch.taps.begin * filter.layout.strides[axis]);
  filter.region = (filter.region * (kMostTaps + 1) + stretch.taps.begin) * (kMostTaps + 1) + stretch.taps.end;
  region.first_output += stretch.outputs.begin * output.strides[axis];
}

}  // namespace

template <class Weight>
std::vector<ConvRegion> regions_of(const ConvShape& shape, const Filter& filter, const Layout& output) {
  const Window& down = shape.axes[kHeight];
  const Window& across = shape.axes[kWidth];
  const auto suits = [](const Window& w) {
    return w.taps <= kMostTaps && w.dilation > 1 && w.output <= 8 * w.dilation;
  };
  if (!suits(down) || !suits(across)) return {};
  std::vector<ConvRegion> regions;
  for (const Stretch& rows : stretches_of(down)) {
    for (const Stretch& columns : stretches_of(across)) {
      crop<Weight>(regions.emplace_back(ConvRegion{shape, filter}), kHeight, rows, output);
      crop<Weight>(regions.back(), kWidth, columns, output);
    }
  }
  return regions;
}

template std::vector<ConvRegion> regions_of<float>(const ConvShape&, const Filter&, const Layout&);
template std::vector<ConvRegion> regions_of<int8_t>(const ConvShape&, const Filter&, const Layout&);

}  // namespace torch_ext
