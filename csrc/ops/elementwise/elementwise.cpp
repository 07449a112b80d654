#include "ops/elementwise/elementwise.h"

#include <algorithm>

#include "base/memory.h"

namespace torch_ext {
namespace {

constexpr int64_t kFlatRow = 256;            // elements, where no term depends on the channel
constexpr int64_t kBlockElements = 8 << 10;  // written by one input after another while they stay in L1
constexpr double kOperationsPerElement = 0.4;

class Pass {
 public:
  explicit Pass(const Context& context, const Elementwise& problem) : context_(context), problem_(problem) {
    quantized_ = problem.output_quantization || problem.residual.quantization;
    for (const Operand& input : problem.inputs) {
      channels_ += input.channels;
      quantized_ |= input.quantization.has_value();
    }
  }

  int64_t channels() const { return channels_; }

  // `pixels` are counted through all images, and lie inside `image`.
  void run(int64_t image, Range pixels) const {
    const Elementwise& p = problem_;
    const float* scale = p.scale == nullptr ? nullptr : p.scale + (p.scale_per_image ? image * channels_ : 0);
    if (!quantized_) {
      return each_block(pixels, [&](const Operand& input, int64_t channel, Range block) {
        const int64_t first = block.begin * channels_;
        const auto* residual = static_cast<const float*>(p.residual.data);
        context_.floats<float>().product.finish(rows_of<float>(input, channel, block),
                                                {static_cast<float*>(p.output) + first, scale, p.shift,
                                                 residual == nullptr ? nullptr : residual + first, 1, p.activation});
      });
    }
    const auto [whole, factor] = requantization(p.output, p.output_quantization, p.residual, p.activation);
    const Scratch<int32_t> offsets(channels_);
    const Scratch<float> terms(2 * channels_);
    int64_t c = 0;
    for (const Operand& input : p.inputs) {
      const Quantization from = input.quantization.value_or(Quantization{});
      for (const int64_t end = c + input.channels; c < end; ++c) {
        offsets[c] = -from.zero_point;
        terms[c] = from.scale * (scale == nullptr ? 1 : scale[c]) * factor;
        terms[channels_ + c] = p.shift == nullptr ? 0 : p.shift[c] * factor;
      }
    }
    QuantEpilogue epilogue = whole;
    epilogue.offset = offsets.data();
    epilogue.scale = terms.data();
    epilogue.bias = &terms[channels_];
    each_block(pixels, [&](const Operand& input, int64_t channel, Range block) {
      const int64_t first = block.begin * channels_;
      epilogue.output = static_cast<char*>(p.output) + first * (p.output_quantization ? 1 : 4);
      if (p.residual.data != nullptr) epilogue.residual = static_cast<const uint8_t*>(p.residual.data) + first;
      if (input.quantization)
        return context_.target->common->requantize_bytes(rows_of<uint8_t>(input, channel, block), epilogue);
      context_.target->common->requantize_floats(rows_of<float>(input, channel, block), epilogue);
    });
  }

 private:
  template <class T>
  RowsJob<T> rows_of(const Operand& input, int64_t channel, Range block) const {
    return {static_cast<const T*>(input.data) + block.begin * input.channels,
            input.channels,
            block.size(),
            input.channels,
            nullptr,
            channels_,
            channel};
  }

  template <class Visit>
  void each_block(Range pixels, Visit visit) const {
    const int64_t step = larger(kBlockElements / channels_, 8);
    for (int64_t first = pixels.begin; first < pixels.end; first += step) {
      int64_t channel = 0;
      for (const Operand& input : problem_.inputs) {
        visit(input, channel, {first, smaller(pixels.end, first + step)});
        channel += input.channels;
      }
    }
  }

  const Context& context_;
  const Elementwise& problem_;
  int64_t channels_ = 0;
  bool quantized_ = false;
};

void run_by_pixels(const Context& context, const Elementwise& problem) {
  const Pass pass(context, problem);
  const int64_t pixels = problem.images * problem.pixels;
  if (pixels == 0 || pass.channels() == 0) return;
  context.threads.worth(static_cast<double>(pixels * pass.channels()) * kOperationsPerElement)
      .split(pixels, [&](Range range) {
        for (int64_t image = range.begin / problem.pixels; image * problem.pixels < range.end; ++image) {
          pass.run(image,
                   {larger(range.begin, image * problem.pixels), smaller(range.end, (image + 1) * problem.pixels)});
        }
      });
}

}  // namespace

Requantization requantization(void* output, std::optional<Quantization> quantization, const Operand& residual,
                              const Activation& activation) {
  Requantization result{{.output = output, .type = QuantOutput::float32, .activation = activation}, 1};
  QuantEpilogue& epilogue = result.epilogue;
  if (quantization) {
    const float inverse = 1 / quantization->scale;
    epilogue.type = QuantOutput::bytes;
    epilogue.zero_point = quantization->zero_point;
    const auto lowest = static_cast<float>(-epilogue.zero_point);
    const auto highest = static_cast<float>(UINT8_MAX - epilogue.zero_point);
    epilogue.low = lowest;
    epilogue.high = highest;
    if (activation.kind == ActivationKind::clamp) {  // it joins the clamp to the byte's range
      epilogue.low = std::clamp(static_cast<float>(activation.low) * inverse, lowest, highest);
      epilogue.high = std::clamp(static_cast<float>(activation.high) * inverse, lowest, highest);
      epilogue.activation = {};
    }
    (epilogue.activation.kind == ActivationKind::none ? result.factor : epilogue.after_activation) = inverse;
  }
  if (residual.quantization) {
    epilogue.residual = static_cast<const uint8_t*>(residual.data);
    epilogue.residual_scale = residual.quantization->scale * result.factor;
    epilogue.residual_zero = residual.quantization->zero_point;
  }
  return result;
}

void elementwise(const Context& context, const Elementwise& problem) {
  if (problem.inputs.size() > 1 || problem.scale != nullptr || problem.shift != nullptr)
    return run_by_pixels(context, problem);
  // Channels are all alike, so long rows replace them, and one short row takes what is left.
  Operand input = problem.inputs[0];
  const int64_t elements = problem.images * problem.pixels * input.channels;
  Elementwise flat = problem;
  flat.inputs = {&input, 1};
  flat.images = 1;
  flat.pixels = elements / kFlatRow;
  input.channels = kFlatRow;
  run_by_pixels(context, flat);

  const int64_t done = flat.pixels * kFlatRow;
  const auto skip = [done](const void* data, bool bytes) {
    return static_cast<const char*>(data) + done * (bytes ? 1 : 4);
  };
  input = {skip(input.data, input.quantization.has_value()), elements - done, input.quantization};
  if (flat.residual.data != nullptr)
    flat.residual.data = skip(flat.residual.data, flat.residual.quantization.has_value());
  flat.output = const_cast<char*>(skip(flat.output, flat.output_quantization.has_value()));
  flat.pixels = 1;
  run_by_pixels(context, flat);
}

}  // namespace torch_ext
