#include "ops/pool/pool.h"

#include "bindings/checks.h"

namespace torch_ext {
namespace {

struct PoolOptions {
  at::IntArrayRef kernel_size, stride, padding, dilation;
  bool ceil_mode;
};

// A pooling's checked windows, and its result.
class Pooling {
 public:
  Pooling(const Checks& checks, const Tensor& input, const PoolOptions& options) {
    const char* op = checks.op;
    checks.rank("input", input, 4, "(batch, channels, height, width)");
    const auto taps = checks.per_dimension("kernel_size", options.kernel_size, 2, 1);
    const auto strides = options.stride.empty() ? taps : checks.per_dimension("stride", options.stride, 2, 1);
    const auto paddings = checks.per_dimension("padding", options.padding, 2, 0);
    const auto dilations = checks.per_dimension("dilation", options.dilation, 2, 1);
    sizes_ = {input.sym_size(0), input.sym_size(1)};
    for (int dim = 0; dim < 2; ++dim) {
      const Window window{0, 0, taps[dim], strides[dim], dilations[dim], paddings[dim]};
      TORCH_CHECK(window.padding <= window.taps / 2, op, ": padding must be at most half of kernel_size ",
                  options.kernel_size, ", got ", options.padding);
      const c10::SymInt size = input.sym_size(dim + 2);
      TORCH_CHECK(size.maybe_as_int().value_or(0) <= kLargestSize, op, ": input of size ", input.sym_sizes(),
                  " is too large");
      // ceil_mode adds a last window if it starts inside the input. As a constant, that needs no guard on the size.
      const int64_t span = (window.taps - 1) * window.dilation + 1;
      const int64_t overhang = options.ceil_mode ? smaller(window.stride - 1, span - 1 - window.padding) : 0;
      const c10::SymInt slack = size + (2 * window.padding + overhang - span);
      TORCH_EXT_CHECK_SIZE(slack.sym_ge(0).sym_and(size.sym_ge(1)), op, ": input of size ", input.sym_sizes(),
                           " with padding ", options.padding, " is smaller than kernel_size ", options.kernel_size,
                           " with dilation ", options.dilation);
      sizes_.push_back(slack / window.stride + 1);
      windows_[dim] = window;
    }
  }

  c10::SymIntArrayRef sizes() const { return sizes_; }

  // `input` is dense, in the given format.
  template <class T>
  PoolJob<T> job(const Tensor& input, const Tensor& output, bool is_channels_last) const {
    PoolJob<T> job{static_cast<const T*>(input.const_data_ptr()),
                   static_cast<T*>(output.data_ptr()),
                   input.size(0) * (is_channels_last ? 1 : input.size(1)),
                   is_channels_last ? input.size(1) : 1,
                   windows_[0],
                   windows_[1],
                   {}};
    job.vertical.input = input.size(2);
    job.vertical.output = output.size(2);
    job.horizontal.input = input.size(3);
    job.horizontal.output = output.size(3);
    return job;
  }

 private:
  std::array<Window, 2> windows_;
  SymSizes sizes_;
};

Tensor pool_maximum(const char* op, const Tensor& input, const PoolOptions& options) {
  const Checks checks(op, input);
  checks.dtype("input", input, {at::kFloat, at::kDouble, at::kChar, at::kByte});
  const Pooling pooling(checks, input, options);
  const at::MemoryFormat format = input.suggest_memory_format();
  Tensor output = new_output(op, input, pooling.sizes(), input.scalar_type(), format);
  if (!has_work(output)) return output;
  const Tensor dense = input.contiguous(format);
  const auto run = [&]<class T>(T) {
    const Context context = aten_context();
    const PoolJob<T> job = pooling.job<T>(dense, output, format == at::MemoryFormat::ChannelsLast);
    run_layer(context, *prepare_max_pool(context, job), job.input, job.output);
  };
  if (input.scalar_type() == at::kChar) {
    run(int8_t{});
  } else if (input.scalar_type() == at::kByte) {
    run(uint8_t{});
  } else {
    with_float_type(input.scalar_type(), run);
  }
  return output;
}

Tensor max_pool2d(const Tensor& input, at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding,
                  at::IntArrayRef dilation, bool ceil_mode) {
  return pool_maximum("max_pool2d", input, {kernel_size, stride, padding, dilation, ceil_mode});
}

Tensor max_pool2x2(const Tensor& input, at::IntArrayRef padding, bool ceil_mode) {
  return pool_maximum("max_pool2x2", input, {{2}, {2}, padding, {1}, ceil_mode});
}

void average(const Checks& checks, const Pooling& pooling, const Tensor& input, const Tensor& output,
             const Averaging& averaging) {
  const Tensor dense = channels_last(checks.op, input);
  const Context context = aten_context();
  const Prepared layer = input.scalar_type() == at::kByte
                             ? prepare_average_pool(context, pooling.job<uint8_t>(dense, output, true), averaging)
                             : prepare_average_pool(context, pooling.job<float>(dense, output, true), averaging);
  run_layer(context, *layer, dense.const_data_ptr(), output.data_ptr());
}

Tensor avg_pool2d(const Tensor& input, at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding,
                  bool ceil_mode, bool count_include_pad, const OptionalTensor& input_range) {
  const Checks checks("avg_pool2d", input);
  checks.dtype("input", input, {at::kFloat, at::kByte});
  const Pooling pooling(checks, input, {kernel_size, stride, padding, {1}, ceil_mode});
  const Averaging averaging{nullptr, input.scalar_type() == at::kByte, count_include_pad,
                            checks.range("input_range", input_range).value_or(Quantization{}).zero_point};
  Tensor output = new_output(checks.op, input, pooling.sizes(), input.scalar_type(), at::MemoryFormat::ChannelsLast);
  if (has_work(output)) average(checks, pooling, input, output, averaging);
  return output;
}

Tensor global_avg_pool2d(const Tensor& input, const OptionalTensor& input_range) {
  const Checks checks("global_avg_pool2d", input);
  checks.dtype("input", input, {at::kFloat, at::kByte});
  checks.rank("input", input, 4, "(batch, channels, height, width)");
  const Quantization from = checks.range("input_range", input_range).value_or(Quantization{});
  Tensor output = new_output(checks.op, input, {input.sym_size(0), input.sym_size(1), 1, 1}, at::kFloat);
  if (!has_work(output)) return output;
  const Pooling pooling(checks, input, {input.sizes().slice(2), {}, {0}, {1}, false});
  average(checks, pooling, input, output, {nullptr, false, false, from.zero_point, from.scale});
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_operator<max_pool2x2>(library, "max_pool2x2(Tensor input, int[2] padding=0, bool ceil_mode=False) -> Tensor");
  define_operator<max_pool2d>(library,
                              "max_pool2d(Tensor input, int[2] kernel_size, int[2] stride=[], int[2] padding=0, "
                              "int[2] dilation=1, bool ceil_mode=False) -> Tensor");
  define_operator<avg_pool2d>(library,
                              "avg_pool2d(Tensor input, int[2] kernel_size, int[2] stride=[], int[2] padding=0, "
                              "bool ceil_mode=False, bool count_include_pad=True, Tensor? input_range=None) -> Tensor");
  define_operator<global_avg_pool2d>(library, "global_avg_pool2d(Tensor input, Tensor? input_range=None) -> Tensor");
}

}  // namespace torch_ext
