// An inverted residual block in one pass: a direct convolution, the depthwise one that reads it and, where the
// threads can cut the image by rows, the 1x1 one after that. The images between them, which are the block's largest,
// exist only as a few rows in each core's cache.
#include "ops/conv/algorithms.h"
#include "ops/conv/depthwise.h"
#include "ops/conv/fused_direct.h"

namespace torch_ext {
namespace {

// Made at a time: enough for the weights to arrive, few enough for L2. Bytes leave room for twice as many.
constexpr int64_t kStepPixels = 224;

// Few channels take more pixels at a time, since a step costs as much to set up as some dozens of them do to compute.
constexpr int64_t kMostStepPixels = 1024;  // keeps the tables of rows in L1
constexpr double kStepShare = 0.25;        // of L2

// Limits on the image after the first layer.
constexpr int64_t kWidestRow = 1024;        // pixels; a step is at least one row
constexpr double kWindowRowsShare = 0.75;   // of L2, for the rows under the filter's height
constexpr int64_t kFewestPixels = 128;      // in a batch, whose images otherwise share each fetch of weights
constexpr double kMostRowsRepeated = 0.15;  // the share of rows that two threads both make
constexpr double kWeightsShare = 0.5;       // of L2, for the weights that every step reads

// Threads that share an image's rows both make those at the cut, so a small image is cut by channels.
bool is_cut_by_channels(const Extents& image) { return image[kBatch] == 1 && volume(image) <= kStepPixels; }

template <class F>
class Bottleneck final : public Layer {
 public:
  Bottleneck(const Targeted<F>& expand, const Targeted<F>& depthwise, const Targeted<F>* project)
      : second_(depthwise),
        lanes_(second_.context.template products<F>().lanes),
        expand_({second_.context, expand.problem}),  // both must cut the channels at the same vectors
        depthwise_(second_.context, second_.problem) {
    if (project != nullptr) {
      Targeted<F> on_scratch = *project;
      on_scratch.problem.input.layout = rows_of_scratch(project->problem.shape.axes[kWidth].input, {0, channels()});
      project_.emplace(on_scratch);
    }
    const double work = expand_.work() + depthwise_.work() + (project_ ? project_->work() : 0);
    const Extents between = expand_.problem().shape.outputs();
    const int64_t height = second_.problem.shape.axes[kHeight].output;
    threads = second_.context.threads.worth(work).count;
    blocks_ = Blocks({.extents = {between[kBatch], 1, height, 1},
                      .size = height,
                      .columns = project_ ? 1 : separable_panels(),
                      .heavy_weights = !project_ && is_cut_by_channels(between)},
                     threads);
    tasks = blocks_.tasks();
    algorithm = project_ ? "bottleneck" : "pair";
    int16 = expand.problem.int16 || (project_ && project_->problem().int16);
  }

  // A task's box is rows of one image.
  void run(int64_t task, const Buffers& buffers) const override {
    Box box = blocks_.box(task);
    Range slice = blocks_.slice(task);
    if (project_ || slice.end == separable_panels()) slice.end = expand_.panels().count();
    const Window& down = second_.problem.shape.axes[kHeight];
    const Window& across = second_.problem.shape.axes[kWidth];
    const int64_t reach = (down.taps - 1) * down.dilation;
    const auto rows_read_by = [&](int64_t row) {
      return bounded(row * down.stride - down.padding + reach + 1, 0, down.input);
    };
    const Range outputs = box[kHeight];
    const Range rows{bounded(outputs.begin * down.stride - down.padding, 0, down.input), rows_read_by(outputs.end - 1)};

    // The ring holds whole steps, so that none wraps around, and the rows before a step that windows still need.
    const Range channels = expand_.panels().outputs(slice);
    const int64_t step = bounded(step_pixels(channels) / across.input, 1, larger(1, rows.size()));
    const int64_t capacity = round_up(smaller(step + reach, larger(1, rows.size())), step);
    const Layout layout = rows_of_scratch(across.input, channels);
    const Scratch<typename F::Input> ring(capacity * layout.strides[kHeight]);
    const auto slot = [&](int64_t row) { return (row - rows.begin) % capacity * layout.strides[kHeight]; };
    const typename F::Epilogue to_ring = epilogue_for<F>(expand_.problem(), {.output = ring.data()});

    int64_t made = rows.begin;
    for (int64_t done = outputs.begin; done < outputs.end; done = box[kHeight].end) {
      while (made < rows_read_by(done)) {
        const Box next{box[kBatch], box[kDepth], Range{made, smaller(made + step, rows.end)}, Range{0, across.input}};
        expand_.compute(next, slice, buffers.inputs[0], {to_ring, layout, slot(made) - channels.begin, true}, false);
        made = next[kHeight].end;
      }
      box[kHeight] = {done, done + 1};
      box[kWidth] = {0, across.output};
      const int64_t last = smaller(outputs.end, done + step + reach);
      while (box[kHeight].end < last && rows_read_by(box[kHeight].end) <= made) ++box[kHeight].end;
      finish(box, buffers, [&](const Destination<F>& to) {
        depthwise_.compute(box, channels, depthwise_.windows_of(box), layout.strides[kWidth], to,
                           [&](const Extents& at) { return &ring[slot(at[kHeight])]; });
      });
    }
  }

 private:
  int64_t channels() const { return second_.problem.shape.out_channels; }

  static int64_t step_pixels(Range channels) {
    const int64_t fitting = share_of_l2(kStepShare) / (channels.size() * int64_t{sizeof(typename F::Input)});
    return bounded(fitting, kStepPixels * (F::kInteger ? 2 : 1), kMostStepPixels);
  }

  // The depthwise layer's partial last vector overlaps the one before it, so those two must be in one slice.
  int64_t separable_panels() const {
    const int64_t count = expand_.panels().count();
    return count > 1 && expand_.panels().columns(count - 1).channels.size() < lanes_ ? count - 1 : count;
  }

  Layout rows_of_scratch(int64_t width, Range channels) const {
    const int64_t pixel = round_up(channels.size(), lanes_);
    return {{0, 0, width * pixel, pixel}};
  }

  // Has the depthwise layer write the box to the output, or else to scratch, from which the last layer takes it.
  template <class Convolve>
  void finish(const Box& box, const Buffers& buffers, Convolve convolve) const {
    const ConvProblem<F>& last = project_ ? project_->problem() : second_.problem;
    const typename F::Epilogue epilogue = epilogue_for<F>(last, buffers);
    const Destination<F> output{epilogue, last.output, offset_of(corner_of(box), last.output.strides)};
    if (!project_) return convolve(output);
    const Layout& layout = last.input.layout;
    const Scratch<typename F::Input> mixed(box[kHeight].size() * layout.strides[kHeight]);
    convolve({epilogue_for<F>(second_.problem, {.output = mixed.data()}), layout, 0, true});
    project_->compute(box_of(extents_of(box)), {0, project_->panels().count()}, mixed.data(), output, true);
  }

  const Targeted<F> second_;
  const int64_t lanes_;
  const FusedDirect<F> expand_;
  const Depthwise<F> depthwise_;
  std::optional<FusedDirect<F>> project_;
  Blocks blocks_;
};

bool suits_one_pass(const ConvShape& first, const ConvShape& second, const ConvShape* third, int64_t threads,
                    int64_t element_bytes) {
  const Extents between = first.outputs();
  const Window& down = second.axes[kHeight];
  const int64_t span = smaller((down.taps - 1) * down.dilation + 1, down.input);
  const int64_t elements_in_rows = share_of_l2(kWindowRowsShare) / element_bytes;
  if (first.groups != 1 || first.in_channels == 0 || first.out_channels == 0 || down.stride > span) return false;
  if (between[kWidth] > kWidestRow || span > elements_in_rows / between[kWidth] / first.out_channels) return false;
  if (between[kBatch] > 1 && between[kHeight] * between[kWidth] < kFewestPixels) return false;
  if (third != nullptr) {
    const int64_t weights = (first.in_channels * first.taps() + third->out_channels) * first.out_channels;
    if (second.axes[kWidth].output > kWidestRow || is_cut_by_channels(between)) return false;
    if (weights * element_bytes > share_of_l2(kWeightsShare)) return false;
  }
  const int64_t cuts = (threads - 1) / between[kBatch];
  return is_cut_by_channels(between) ||
         static_cast<double>(cuts * (span - down.stride)) <= kMostRowsRepeated * static_cast<double>(down.input);
}

}  // namespace

template <class F>
Prepared prepare_bottleneck(const Targeted<F>& expand, const Targeted<F>& depthwise, const Targeted<F>* project) {
  const ConvShape* third = project != nullptr ? &project->problem.shape : nullptr;
  if (!suits_one_pass(expand.problem.shape, depthwise.problem.shape, third, depthwise.context.threads.count,
                      sizeof(typename F::Input)))
    return nullptr;
  return std::make_unique<Bottleneck<F>>(expand, depthwise, project);
}

template Prepared prepare_bottleneck(const Targeted<Float32>&, const Targeted<Float32>&, const Targeted<Float32>*);
template Prepared prepare_bottleneck(const Targeted<Int16Pairs>&, const Targeted<Int16Pairs>&,
                                     const Targeted<Int16Pairs>*);
template Prepared prepare_bottleneck(const Targeted<ByteQuads>&, const Targeted<ByteQuads>&,
                                     const Targeted<ByteQuads>*);

}  // namespace torch_ext
