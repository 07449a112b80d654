// Norms, softmax and resizing as single operators.
#include "base/memory.h"
#include "bindings/checks.h"
#include "ops/norm/norm.h"
#include "ops/norm/softmax.h"
#include "ops/resize/resize.h"

namespace torch_ext {
namespace {

// A norm's optional weight and bias, as dense floats.
class Affine {
 public:
  Affine(const Checks& checks, const OptionalTensor& weight, const OptionalTensor& bias, c10::SymIntArrayRef sizes)
      : weight_(dense(checks, "weight", weight, sizes)), bias_(dense(checks, "bias", bias, sizes)) {}

  const float* weight() const { return weight_.defined() ? weight_.const_data_ptr<float>() : nullptr; }
  const float* bias() const { return bias_.defined() ? bias_.const_data_ptr<float>() : nullptr; }

 private:
  static Tensor dense(const Checks& checks, const char* name, const OptionalTensor& term, c10::SymIntArrayRef sizes) {
    if (!given(term)) return {};
    checks.dtype(name, *term, {at::kFloat});
    checks.sizes(name, *term, sizes);
    return term->contiguous();
  }

  Tensor weight_, bias_;
};

// Each row of `job.columns` values is normalized.
void normalize(const Tensor& input, const Tensor& output, NormJob job) {
  job.input_stride = job.output_stride = job.columns;
  job.rows = {0, output.numel() / job.columns};
  const Context context = aten_context();
  run_layer(context, *prepare_row_norm(context, job), input.contiguous().const_data_ptr(), output.data_ptr());
}

Tensor trailing_norm(const char* op, const Tensor& input, c10::SymIntArrayRef shape, const OptionalTensor& weight,
                     const OptionalTensor& bias, double eps, bool centred) {
  const Checks checks(op, input);
  checks.dtype("input", input, {at::kFloat});
  bool fits = !shape.empty() && std::ssize(shape) <= input.dim();
  for (int64_t dim = 0; fits && dim < std::ssize(shape); ++dim)
    fits = input.sym_size(dim - std::ssize(shape)).sym_eq(shape[dim]).expect_true(__FILE__, __LINE__);
  TORCH_CHECK(fits, op, ": normalized_shape ", shape, " must be the last sizes of input, which has size ",
              input.sym_sizes());
  const Affine affine(checks, weight, bias, shape);
  Tensor output = new_output(op, input, input.sym_sizes(), at::kFloat);
  if (!has_work(output)) return output;
  normalize(input, output,
            {.rows = {},
             .columns = c10::multiply_integers(input.sizes().slice(input.dim() - shape.size())),
             .weight = affine.weight(),
             .bias = affine.bias(),
             .epsilon = static_cast<float>(eps),
             .centred = centred,
             .activation = {}});
  return output;
}

Tensor layer_norm(const Tensor& input, c10::SymIntArrayRef shape, const OptionalTensor& weight,
                  const OptionalTensor& bias, double eps) {
  return trailing_norm("layer_norm", input, shape, weight, bias, eps, true);
}

Tensor rms_norm(const Tensor& input, c10::SymIntArrayRef shape, const OptionalTensor& weight,
                std::optional<double> eps) {
  return trailing_norm("rms_norm", input, shape, weight, std::nullopt,
                       eps.value_or(std::numeric_limits<float>::epsilon()), false);
}

Tensor group_norm(const Tensor& input, int64_t groups, const OptionalTensor& weight, const OptionalTensor& bias,
                  double eps) {
  const Checks checks("group_norm", input);
  checks.dtype("input", input, {at::kFloat});
  TORCH_CHECK(input.dim() >= 2, checks.op, ": input must be (batch, channels, ...), got size ", input.sym_sizes());
  checks.per_dimension("num_groups", groups, 1, 1);
  TORCH_EXT_CHECK_SIZE((input.sym_size(1) % groups).sym_eq(0), checks.op, ": num_groups (", groups,
                       ") must divide the ", input.sym_size(1), " channels");
  const Affine affine(checks, weight, bias, {input.sym_size(1)});
  const at::MemoryFormat format = input.suggest_memory_format();
  Tensor output = new_output(checks.op, input, input.sym_sizes(), at::kFloat, format);
  if (!has_work(output)) return output;
  const int64_t channels = input.size(1);
  const int64_t pixels = input.numel() / input.size(0) / channels;
  const GroupNorm norm{input.size(0), pixels,          channels,      groups, channels,
                       channels,      affine.weight(), affine.bias(), eps,    {}};
  const Tensor dense = input.contiguous(format);
  const void* data = dense.const_data_ptr();
  const Context context = aten_context();
  if (format == at::MemoryFormat::Contiguous) {
    run_layer(context, *prepare_planar_group_norm(context, norm), data, output.data_ptr());
    return output;
  }
  const Scratch<float> moments(norm.moments());
  run_layer(context, *prepare_group_moments(context, norm), data, moments.data());
  run_layer(context, *prepare_group_norm(context, norm),
            {.inputs = &data, .gate = moments.data(), .output = output.data_ptr()});
  return output;
}

Tensor softmax(const Tensor& input, int64_t dim) {
  const Checks checks("softmax", input);
  checks.dtype("input", input, {at::kFloat});
  const int64_t rank = larger(1, input.dim());
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank, checks.op, ": dim must lie in [", -rank, ", ", rank - 1, "], got ",
                    dim);
  Tensor output = new_output(checks.op, input, input.sym_sizes(), at::kFloat);
  if (!has_work(output)) return output;
  const int64_t length = input.dim() == 0 ? 1 : input.size(dim);
  const int64_t inner = input.dim() == 0 ? 1 : output.stride(dim);
  const Context context = aten_context();
  run_layer(context, *prepare_softmax(context, {output.numel() / length / inner, length, inner}),
            input.contiguous().const_data_ptr(), output.data_ptr());
  return output;
}

// `factors` are those that `given_size` was found from, if it was. They decide an empty one.
Tensor interpolate(const Tensor& input, c10::SymIntArrayRef given_size, std::optional<c10::ArrayRef<double>> factors,
                   std::string_view mode, bool align_corners) {
  const Checks checks("interpolate", input);
  checks.dtype("input", input, {at::kFloat});
  const int64_t dims = input.dim() - 2;
  TORCH_CHECK(dims >= 1 && dims <= 3, checks.op, ": input must be 3-D, 4-D or 5-D, got size ", input.sym_sizes());
  SymSizes size(given_size.begin(), given_size.end());
  for (int64_t dim = 0; factors && dim < smaller(dims, std::ssize(*factors)); ++dim) {
    const double factor = (*factors)[dim];
    TORCH_CHECK(factor >= 1e-10 && factor <= 1e10, checks.op, ": scale_factor must be positive and finite");
    if (!given_size.empty()) continue;
    const auto from = static_cast<double>(input.sym_size(dim + 2).guard_int(__FILE__, __LINE__));
    size.emplace_back(static_cast<int64_t>(std::min(from * factor, 0x1p44)));
  }
  TORCH_CHECK(std::ssize(size) == dims && (!factors || std::ssize(*factors) == dims), checks.op,
              ": size and scale_factor must hold one value for each of the ", dims, " spatial dimensions");
  TORCH_CHECK_NOT_IMPLEMENTED(mode == "nearest" || mode == "nearest-exact" || mode == "linear", checks.op,
                              ": mode must be nearest, nearest-exact or linear, got '", mode, "'");
  TORCH_CHECK(mode == "linear" || !align_corners, checks.op, ": align_corners needs a linear mode");
  SymSizes sizes{input.sym_size(0), input.sym_size(1)};
  for (int64_t dim = 0; dim < dims; ++dim) {
    for (const c10::SymInt& each : {input.sym_size(dim + 2), size[dim]}) {
      TORCH_EXT_CHECK_SIZE(each.sym_ge(each.maybe_as_int().value_or(0) <= kLargestWindowValue ? 1 : INT64_MAX),
                           checks.op, ": sizes must be positive and below 2^31, got input of size ", input.sym_sizes(),
                           " and size ", c10::SymIntArrayRef(size));
    }
    sizes.push_back(size[dim]);
  }
  const at::MemoryFormat format = input.suggest_memory_format();
  Tensor output = new_output(checks.op, input, sizes, at::kFloat, format);
  if (!has_work(output)) return output;
  const Tensor source =
      format == at::MemoryFormat::Contiguous && input.stride(-1) == 1 ? input : input.contiguous(format);
  Resize resize{.from = {input.size(0), 1, 1, 1},
                .to = {input.size(0), 1, 1, 1},
                .dims = dims,
                .channels = input.size(1),
                .input = layout_of(source),
                .output = layout_of(output),
                .linear = mode == "linear",
                .align_corners = align_corners,
                .exact = mode == "nearest-exact",
                .given_channels_last = dims > 1 && input.is_contiguous(channels_last_format(input.dim()))};
  for (int64_t dim = 0; dim < dims; ++dim) {
    resize.from[kAxes - dims + dim] = input.size(dim + 2);
    resize.to[kAxes - dims + dim] = output.size(dim + 2);
    resize.factors[kAxes - dims + dim] = factors ? (*factors)[dim] : 0;
  }
  const Context context = aten_context();
  run_layer(context, *prepare_resize(context, resize), source.const_data_ptr(), output.data_ptr());
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string affine = "Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor";
  define_operator<layer_norm>(library, "layer_norm(Tensor input, SymInt[] normalized_shape, " + affine);
  define_operator<rms_norm>(
      library, "rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor");
  define_operator<group_norm>(library, "group_norm(Tensor input, int num_groups, " + affine);
  define_operator<softmax>(library, "softmax(Tensor input, int dim) -> Tensor");
  define_operator<interpolate>(library,
                               "interpolate(Tensor input, SymInt[] size, float[]? scale_factor=None, "
                               "str mode='nearest', bool align_corners=False) -> Tensor");
}

}  // namespace torch_ext
