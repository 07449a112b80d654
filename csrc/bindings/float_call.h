#pragma once

#include "bindings/conv_geometry.h"
#include "bindings/weight_cache.h"
#include "ops/conv/conv.h"
#include "ops/conv/planes_product.h"

namespace torch_ext {

// A driver's problem, and what it points to that the caller does not hold.
template <class T>
struct HeldProblem {
  std::shared_ptr<PackedWeights> kept;
  Tensor dense_bias;
  ConvProblem<FloatFormat<T>> problem;
};

// The arguments of any float convolution, and the steps that they share.
struct FloatCall {
  const Checks& checks;
  const Tensor& input;
  const Tensor& weight;
  const OptionalTensor& bias;
  bool keep_weights;
  OptionalTensor residual = std::nullopt;
  Activation activation = {};

  void check_images(std::initializer_list<at::ScalarType> dtypes) const {
    checks.rank("input", input, 4, "(batch, channels, height, width)");
    checks.rank("weight", weight, 4, "(out_channels, in_channels / groups, height, width)");
    checks.dtype("input", input, dtypes);
  }

  void check_dimensions(int64_t dims) const {
    checks.rank("input", input, dims + 2, "(batch, channels, ...)");
    checks.rank("weight", weight, dims + 2, "(channels, channels / groups, ...)");
    checks.dtype("input", input, {at::kFloat});
  }

  void check_terms(const c10::SymInt& channels) const {
    checks.dtype("weight", weight, {input.scalar_type()});
    if (given(bias)) {
      checks.dtype("bias", *bias, {input.scalar_type()});
      checks.sizes("bias", *bias, {channels});
    }
  }

  Tensor new_result(c10::SymIntArrayRef sizes, const c10::SymInt& channels, at::MemoryFormat format) const {
    check_terms(channels);
    if (given(residual)) {
      checks.dtype("residual", *residual, {input.scalar_type()});
      checks.sizes("residual", *residual, sizes);
    }
    return new_output(checks.op, input, sizes, input.scalar_type(), format);
  }

  // The residual must by now have the output's layout.
  template <class T>
  HeldProblem<T> describe(const ConvShape& shape, const ConvLayouts& layouts, T* output) const {
    HeldProblem<T> held{nullptr, given(bias) ? bias->contiguous() : Tensor(), {}};
    held.problem = {.shape = shape,
                    .input = {input.const_data_ptr<T>(), layouts.input},
                    .filter = {.data = weight.const_data_ptr(), .layout = layouts.weight},
                    .epilogue = {.output = output,
                                 .bias = given(bias) ? held.dense_bias.template const_data_ptr<T>() : nullptr,
                                 .residual = given(residual) ? residual->const_data_ptr<T>() : nullptr,
                                 .activation = activation},
                    .output = layouts.output};
    return held;
  }

  // The same, with the weight's packings if they are kept.
  template <class T>
  HeldProblem<T> prepare(const ConvShape& shape, const ConvLayouts& layouts, T* output,
                         std::string_view use = {}) const {
    HeldProblem<T> held = describe(shape, layouts, output);
    if (keep_weights) held.kept = packings_of(weight, use);
    held.problem.filter.kept = held.kept.get();
    return held;
  }

  template <class T, class Driver>
  void run(Driver driver, const ConvShape& shape, const ConvLayouts& layouts, T* output,
           std::string_view use = {}) const {
    const Context context = aten_context();
    const HeldProblem<T> held = prepare(shape, layouts, output, use);
    torch_ext::convolve(context, *driver(context, held.problem), held.problem);
  }

  Tensor convolve(const ConvOptions& options, at::MemoryFormat format) {
    const ConvGeometry geometry(checks, input.sym_sizes(), weight.sym_sizes(), options);
    Tensor output = new_result(geometry.output_sizes(), weight.sym_size(0), format);
    if (!has_work(output)) return output;
    if (given(residual)) residual = channels_last(checks.op, *residual);
    with_float_type(input.scalar_type(), [&]<class T>(T) {
      const ConvLayouts layouts{layout_of(input), layout_of(weight), layout_of(output)};
      T* const result = output.mutable_data_ptr<T>();
      // One channel is a plane in either format, but a fused operator must give the engine's bits.
      if (format == at::MemoryFormat::Contiguous &&
          multiply_planes<T>(aten_context(), describe(geometry.shape(), layouts, result).problem, keep_weights))
        return;
      run<T>(prepare_float_conv<T>, geometry.shape(), layouts, result);
    });
    return output;
  }
};

}  // namespace torch_ext
