#include "bindings/checks.h"

#include <algorithm>

#include "ops/activations.h"

namespace torch_ext {
namespace {

std::string dtype_name(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return "float32";
    case at::kDouble:
      return "float64";
    case at::kHalf:
      return "float16";
    case at::kBFloat16:
      return "bfloat16";
    case at::kByte:
      return "uint8";
    case at::kChar:
      return "int8";
    case at::kShort:
      return "int16";
    case at::kInt:
      return "int32";
    case at::kLong:
      return "int64";
    default:
      return c10::toString(dtype);
  }
}

}  // namespace

std::string dtype_names(c10::ArrayRef<at::ScalarType> dtypes) {
  std::string names;
  for (const at::ScalarType dtype : dtypes) names += (names.empty() ? "" : " or ") + dtype_name(dtype);
  return names;
}

void Checks::rank(const char* name, const Tensor& tensor, int64_t wanted, const char* dimensions) const {
  TORCH_CHECK(tensor.defined(), op, ": ", name, " must be a tensor, got None");
  TORCH_CHECK(tensor.dim() == wanted, op, ": ", name, " must be ", wanted, "-D ", dimensions, ", got size ",
              tensor.sym_sizes());
}

void Checks::dtype(const char* name, const Tensor& tensor, std::initializer_list<at::ScalarType> allowed) const {
  TORCH_CHECK(tensor.defined(), op, ": ", name, " must be a tensor, got None");
  TORCH_CHECK(tensor.device() == device_, op, ": ", name, " is on device ", tensor.device(),
              " but the first argument is on ", device_, "; put every tensor on the CPU");
  TORCH_CHECK(std::find(allowed.begin(), allowed.end(), tensor.scalar_type()) != allowed.end(), op, ": ", name,
              " must have dtype ", dtype_names(allowed), ", got ", dtype_name(tensor.scalar_type()));
}

void Checks::sizes(const char* name, const Tensor& tensor, c10::SymIntArrayRef wanted) const {
  bool same = tensor.dim() == static_cast<int64_t>(wanted.size());
  for (int64_t dim = 0; same && dim < tensor.dim(); ++dim)
    same = tensor.sym_size(dim).sym_eq(wanted[dim]).expect_true(__FILE__, __LINE__);
  TORCH_CHECK(same, op, ": ", name, " must have size ", wanted, ", got ", tensor.sym_sizes());
}

std::array<int64_t, 3> Checks::per_dimension(const char* name, at::IntArrayRef values, int64_t count,
                                             int64_t least) const {
  TORCH_CHECK(values.size() == 1 || static_cast<int64_t>(values.size()) == count, op, ": ", name,
              " must hold one value, or one for each of the ", count, " spatial dimensions, got ", values);
  std::array<int64_t, 3> result{};
  for (int64_t dim = 0; dim < count; ++dim) {
    result[dim] = values[values.size() == 1 ? 0 : dim];
    TORCH_CHECK(result[dim] >= least && result[dim] <= kLargestWindowValue, op, ": ", name, " must be ",
                least == 0 ? "non-negative" : "positive", " and below 2^31, got ", values);
  }
  return result;
}

Activation Checks::activation(std::string_view name, double low, double high) const {
  const auto found = activation_named(name, low, high);
  TORCH_CHECK(found, op, ": activation must be one of relu, ", c10::Join(", ", c10::ArrayRef(kActivationNames)),
              ", got '", name, "'");
  return *found;
}

Quantization Checks::range(const char* name, const Tensor& pair) const {
  dtype(name, pair, {at::kFloat});
  if (pair.dim() != 1 || pair.sym_size(0) != 4) sizes(name, pair, {2});
  if (!pair.is_cpu()) return {};
  const Tensor values = pair.contiguous();
  return as_operator(op, [&] { return checked_quantization(name, values.const_data_ptr<float>(), values.numel()); });
}

std::optional<Quantization> Checks::range(const char* name, const OptionalTensor& pair) const {
  if (!given(pair)) return std::nullopt;
  return range(name, *pair);
}

}  // namespace torch_ext
