#include "ops/conv/regions.h"

#include "ops/conv/padded_taps.h"

namespace torch_ext {
namespace {

constexpr int64_t kMostTaps = 3;  // along an axis; each region packs its own copy of the taps that it uses

template <class Weight>
void crop(ConvRegion& region, int axis, const Band& band, const Layout& output) {
  Window& window = region.shape.axes[axis];
  window.padding -= band.outputs.begin * window.stride + band.taps.begin * window.dilation;
  window.output = band.outputs.size();
  window.taps = band.taps.size();
  if (window.taps == 1) window.dilation = 1;
  Filter& filter = region.filter;
  filter.skip<Weight>(band.taps.begin * filter.layout.strides[axis]);
  filter.region = (filter.region * (kMostTaps + 1) + band.taps.begin) * (kMostTaps + 1) + band.taps.end;
  region.first_output += band.outputs.begin * output.strides[axis];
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
  for (const Band& rows : bands_of(down)) {
    for (const Band& columns : bands_of(across)) {
      if (rows.taps.size() == 0 || columns.taps.size() == 0) return {};
      crop<Weight>(regions.emplace_back(ConvRegion{shape, filter}), kHeight, rows, output);
      crop<Weight>(regions.back(), kWidth, columns, output);
    }
  }
  return regions;
}

template std::vector<ConvRegion> regions_of<float>(const ConvShape&, const Filter&, const Layout&);
template std::vector<ConvRegion> regions_of<int8_t>(const ConvShape&, const Filter&, const Layout&);

}  // namespace torch_ext
