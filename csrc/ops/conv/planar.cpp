#include "ops/conv/algorithms.h"
#include "ops/conv/output_block.h"
#include "ops/conv/packing.h"
#include "ops/conv/patch.h"

namespace torch_ext {
namespace {

constexpr double kPlanesShare = 0.25;   // of L2, for what is staged and summed for one box
constexpr int64_t kSliceChannels = 16;  // groups are staged together until they fill a transposed square
constexpr int64_t kWidestVector = 16;   // lanes

// One channel's terms, repeated along a vector, because here the lanes are pixels.
template <class T>
class Repeated {
 public:
  const T* of(const T* values, int64_t channel) {
    if (values == nullptr) return nullptr;
    lanes_.fill(values[channel]);
    return lanes_.data();
  }

 private:
  std::array<T, kWidestVector> lanes_{};
};

template <class F>
class Planar final : public ConvLayer<F> {
  using Base = ConvLayer<F>;
  using Base::context_, Base::problem_, Base::shape_;
  using Sum = typename F::Sum;
  using Weight = typename F::Weight;

 public:
  Planar(const Context& context, const ConvProblem<F>& problem)
      : Base(context, problem),
        kernels_(context.products<F>()),
        units_(ceil_div(shape_.group_inputs(), F::kUnit)),
        group_size_(packed_depth<F>(shape_, 1) * shape_.group_outputs()) {
    const int64_t outputs = shape_.group_outputs();
    packed_ = packed_filter<Weight>(context_, problem_.filter, {&kernels_.planar, shape_.groups},
                                    shape_.groups * group_size_, shape_.groups, [&](int64_t group, Weight* all) {
                                      pack_runs<F>(context_, shape_, problem_.filter,
                                                   {{group * outputs, (group + 1) * outputs}, outputs}, 1,
                                                   all + group * group_size_);
                                    });
    this->threads = context_.threads
                        .worth(static_cast<double>(volume(shape_.outputs())) / kernels_.lanes *
                               static_cast<double>(shape_.groups * group_size_))
                        .count;
    const int64_t slices = bounded(shape_.groups * units_ / kSliceChannels, 1, shape_.groups);
    int64_t pixel_bytes = ceil_div(shape_.groups, slices) * (units_ + 2 * outputs) * sizeof(Sum);
    for (const Window& window : shape_.axes) pixel_bytes *= window.stride > 1 ? window.taps : 1;
    const int64_t rows = 2 * shape_.axes[kHeight].taps;
    blocks_ =
        Blocks({.extents = shape_.outputs(),
                .size = larger(share_of_l2(kPlanesShare) / pixel_bytes, rows * kernels_.lanes * kernels_.panel_vectors),
                .rows = rows,
                .columns = shape_.groups,
                .slices = slices},
               this->threads);
    this->tasks = blocks_.tasks();
  }

 private:
  // An odd number of cache lines, so that planes fall into different cache sets, with room to read past the end.
  static int64_t plane_size(int64_t pixels) {
    constexpr int64_t kLine = kCacheLine / sizeof(Sum);
    return ((ceil_div(pixels, kLine) + 1) | 1) * kLine;
  }

  // Each plane holds one unit of channels.
  void stage(const typename Base::Input& input, const Region& region, Range groups, Sum* planes,
             const Layout& layout) const {
    const int64_t inputs = shape_.group_inputs();
    const int64_t pixels = volume(extents_of(region));
    if constexpr (F::kInteger) {
      // Groups of whole units are staged together.
      const int64_t together = inputs % F::kUnit == 0 ? groups.size() : 1;
      for (int64_t group = groups.begin; group < groups.end; group += together) {
        const int64_t units = together * units_;
        const Patch<typename F::KernelInput> patch(context_, shape_, input, region,
                                                   {group * inputs, (group + together) * inputs}, units * F::kUnit);
        copy_matrix<Sum>(context_, {reinterpret_cast<const Sum*>(patch.data()), units, 1},
                         {planes + (group - groups.begin) * units_ * layout.channel_stride, 1, layout.channel_stride},
                         pixels, units);
      }
    } else {
      gather_patch(context_, shape_, input, region, {groups.begin * inputs, groups.end * inputs}, planes, layout);
      // Stale subnormals in the lanes that no output keeps would slow the multiplies.
      for (int64_t plane = 0; plane < groups.size() * units_; ++plane) {
        std::fill_n(planes + plane * layout.channel_stride + pixels, kernels_.lanes, Sum{0});
      }
    }
  }

  void compute(int64_t task, const typename Base::Input& input, const typename F::Epilogue& epilogue) const override {
    const Box box = blocks_.box(task);
    const Range groups = blocks_.slice(task);
    const Weight* weights = packed_.weights<Weight>();
    const Extents extents = extents_of(box);
    Region region = region_under(shape_, box, true);
    if (shape_.axes[kWidth].stride > 1) region[kWidth] = unfolded_axis(shape_.axes[kWidth], box[kWidth]);
    const Layout staged{dense_strides(extents_of(region), 1), plane_size(volume(extents_of(region)))};
    const Scratch<Sum> planes(checked_product(groups.size() * units_, staged.channel_stride));
    stage(input, region, groups, planes.data(), staged);

    const Scratch<int64_t> taps(shape_.taps());
    const Scratch<int64_t> steps(shape_.taps() * units_);
    list_offsets(shape_.filter(), stepped(staged.strides, region, &PatchAxis::tap_step), 0, taps.data());
    for (int64_t tap = 0; tap < shape_.taps(); ++tap) {
      for (int64_t unit = 0; unit < units_; ++unit)
        steps[tap * units_ + unit] = taps[tap] + unit * staged.channel_stride;
    }

    // Each row overwrites what the vectors of the row before it wrote past their end.
    const int64_t outputs = shape_.group_outputs();
    const Layout summed{dense_strides(extents, 1), plane_size(volume(extents))};
    const Scratch<Sum> sums(groups.size() * outputs * summed.channel_stride);
    const Extents row_strides = stepped(staged.strides, region, &PatchAxis::output_step);
    for (int64_t g = 0; g < groups.size(); ++g) {
      for_each_row(extents, [&](const Extents& row) {
        kernels_.planar({&planes[g * units_ * staged.channel_stride + offset_of(row, row_strides)], steps.data(),
                         shape_.taps() * units_, weights + (groups.begin + g) * group_size_, outputs, extents[kWidth],
                         &sums[g * outputs * summed.channel_stride + offset_of(row, summed.strides)],
                         summed.channel_stride});
      });
    }
    finish(epilogue, box, {groups.begin * outputs, groups.end * outputs}, sums.data(), summed);
  }

  void finish(const typename F::Epilogue& whole, const Box& box, Range channels, const Sum* sums,
              const Layout& layout) const {
    using Residual = typename F::Input;
    const Extents extents = extents_of(box);
    const int64_t lanes = kernels_.lanes;
    const int64_t pixels = volume(extents);
    const int64_t first =
        offset_of(corner_of(box), problem_.output.strides) + channels.begin * problem_.output.channel_stride;
    const Scratch<Residual> residual(whole.residual != nullptr ? channels.size() * layout.channel_stride : 0);
    if (whole.residual != nullptr) {
      copy_pixels(context_, whole.residual + first, problem_.output, residual.data(), layout, extents, channels.size());
    }
    with_output(whole, [&]<class T>(T* output) {
      const Scratch<T> results(channels.size() * layout.channel_stride);
      Repeated<typename F::Real> scale;
      Repeated<typename F::Real> bias;
      Repeated<typename F::Real> slopes;
      Repeated<int32_t> offset;
      for (int64_t plane = 0; plane < channels.size(); ++plane) {
        const int64_t start = plane * layout.channel_stride;
        typename F::Epilogue epilogue = whole;
        epilogue.output = &results[start];
        epilogue.scale = scale.of(whole.scale, channels.begin + plane);
        epilogue.bias = bias.of(whole.bias, channels.begin + plane);
        if constexpr (F::kInteger) epilogue.offset = offset.of(whole.offset, channels.begin + plane);
        epilogue.slopes = slopes.of(whole.slopes, channels.begin + plane);
        if (whole.residual != nullptr) epilogue.residual = &residual[start];
        kernels_.finish({sums + start, lanes, ceil_div(pixels, lanes), lanes, nullptr, lanes}, epilogue);
      }
      copy_pixels<T>(context_, results.data(), layout, output + first, problem_.output, extents, channels.size());
    });
  }

  const ProductKernels<F>& kernels_;
  const int64_t units_;       // of input channels in a group
  const int64_t group_size_;  // Weights
  Packing packed_;
  Blocks blocks_;
};

}  // namespace

template <class F>
Prepared prepare_planar(const Context& context, const ConvProblem<F>& problem) {
  return std::make_unique<Planar<F>>(context, problem);
}

template Prepared prepare_planar<Float32>(const Context&, const ConvProblem<Float32>&);
template Prepared prepare_planar<Float64>(const Context&, const ConvProblem<Float64>&);
template Prepared prepare_planar<Int16Pairs>(const Context&, const ConvProblem<Int16Pairs>&);
template Prepared prepare_planar<ByteQuads>(const Context&, const ConvProblem<ByteQuads>&);

}  // namespace torch_ext
