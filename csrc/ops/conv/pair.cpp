// A direct convolution and the depthwise one that reads it, in one pass. The image between them, which is the
// largest of an inverted residual block, exists only as a ring of rows in each core's cache.
#include "ops/conv/algorithms.h"
#include "ops/conv/depthwise.h"
#include "ops/conv/direct.h"

namespace torch_ext {
namespace {

constexpr int64_t kStepPixels = 224;  // made at a time: enough for the weights to arrive, few enough for L2

// Limits on the image between the two.
constexpr int64_t kWidestRow = 1024;               // pixels; a step is at least one row
constexpr int64_t kLargestWindowRows = 192 << 10;  // elements under the filter's height, which must stay in L2
constexpr int64_t kFewestPixels = 128;             // in a batch, whose images otherwise share each fetch of weights
constexpr double kMostRowsRepeated = 0.15;         // the share of rows that two threads both make

// Threads that share an image's rows both make those at the cut, so a small image is cut by channels.
bool is_cut_by_channels(const Extents& image) { return image[kBatch] == 1 && volume(image) <= kStepPixels; }

class Pair {
 public:
  Pair(const Context& context, const ConvProblem<Float32>& first, const ConvProblem<Float32>& second)
      : context_(context),
        first_(first),
        second_(second),
        direct_(context, first),
        weights_(direct_.weights(false)),
        depthwise_(context, second) {}

  void run() const {
    const Threads threads = context_.threads.worth(direct_.work() + depthwise_.work());
    const Extents between = first_.shape.outputs();
    const int64_t height = second_.shape.axes[kHeight].output;
    const Blocks blocks({.extents = {between[kBatch], 1, height, 1},
                         .size = height,
                         .columns = direct_.panels().count(),
                         .heavy_weights = is_cut_by_channels(between)},
                        threads.count);
    threads.share(blocks.tasks(), [&](int64_t task) { compute(blocks.box(task), blocks.slice(task)); });
  }

 private:
  // The box is rows of one image.
  void compute(Box box, Range slice) const {
    const Window& down = second_.shape.axes[kHeight];
    const int64_t width = second_.shape.axes[kWidth].input;
    const int64_t reach = (down.taps - 1) * down.dilation;
    const auto rows_read_by = [&](int64_t row) {
      return bounded(row * down.stride - down.padding + reach + 1, 0, down.input);
    };
    const Range outputs = box[kHeight];
    const Range rows{bounded(outputs.begin * down.stride - down.padding, 0, down.input), rows_read_by(outputs.end - 1)};

    // The ring holds whole steps, so that none wraps around, and the rows before a step that windows still need.
    const int64_t step = bounded(kStepPixels / width, 1, larger(1, rows.size()));
    const int64_t capacity = round_up(smaller(step + reach, larger(1, rows.size())), step);
    const Range channels = direct_.panels().outputs(slice);
    const Layout layout{
        dense_strides({1, 1, capacity, width}, round_up(channels.size(), context_.products<Float32>().lanes))};
    const Scratch<float> ring(layout.strides[kBatch]);
    const auto slot = [&](int64_t row) { return (row - rows.begin) % capacity * layout.strides[kHeight]; };
    FloatEpilogue<float> to_ring = first_.epilogue;
    to_ring.output = ring.data();

    int64_t made = rows.begin;
    for (int64_t done = outputs.begin; done < outputs.end; done = box[kHeight].end) {
      while (made < rows_read_by(done)) {
        const Box next{box[kBatch], box[kDepth], Range{made, smaller(made + step, rows.end)}, Range{0, width}};
        direct_.compute(next, slice, weights_, {to_ring, layout, slot(made) - channels.begin, true});
        made = next[kHeight].end;
      }
      box[kHeight] = {done, done + 1};
      box[kWidth] = {0, second_.shape.axes[kWidth].output};
      while (box[kHeight].end < outputs.end && rows_read_by(box[kHeight].end) <= made) ++box[kHeight].end;
      depthwise_.compute(box, channels, depthwise_.windows_of(box), layout.strides[kWidth],
                         [&](const Extents& at) { return &ring[slot(at[kHeight])]; });
    }
  }

  const Context& context_;
  const ConvProblem<Float32>& first_;
  const ConvProblem<Float32>& second_;
  const Direct<Float32> direct_;
  const Direct<Float32>::Weights weights_;
  const Depthwise<Float32> depthwise_;
};

}  // namespace

bool suits_one_pass(const ConvShape& first, const ConvShape& second, int64_t threads) {
  const Extents between = first.outputs();
  const Window& down = second.axes[kHeight];
  const int64_t span = smaller((down.taps - 1) * down.dilation + 1, down.input);
  if (first.groups != 1 || first.in_channels == 0 || first.out_channels == 0 || down.stride > span) return false;
  if (between[kWidth] > kWidestRow || span > kLargestWindowRows / between[kWidth] / first.out_channels) return false;
  if (between[kBatch] > 1 && between[kHeight] * between[kWidth] < kFewestPixels) return false;
  const int64_t cuts = (threads - 1) / between[kBatch];
  return is_cut_by_channels(between) ||
         static_cast<double>(cuts * (span - down.stride)) <= kMostRowsRepeated * static_cast<double>(down.input);
}

void direct_then_depthwise(const Context& context, const ConvProblem<Float32>& first,
                           const ConvProblem<Float32>& second) {
  Pair(context, first, second).run();
}

}  // namespace torch_ext
