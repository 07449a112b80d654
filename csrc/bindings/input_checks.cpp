// An optimized model holds one path through the original's Python. These refuse inputs that would have
// taken another. They are operators so that tracing, scripting and export all keep them. A refusal is a
// NotImplementedError, by which a part of a model knows to run the original instead.
#include <algorithm>

#include "bindings/checks.h"

namespace torch_ext {
namespace {

bool holds(const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); }

// `sizes` holds -1 where any size will do. Each of `margins` must be non-negative.
void check_sizes(const Tensor& input, at::IntArrayRef sizes, c10::SymIntArrayRef margins, std::string_view wanted) {
  bool fits = input.dim() == static_cast<int64_t>(sizes.size());
  for (int64_t dim = 0; fits && dim < input.dim(); ++dim)
    fits = sizes[dim] < 0 || holds(input.sym_size(dim).sym_eq(sizes[dim]));
  fits = fits && std::all_of(margins.begin(), margins.end(),
                             [&](const c10::SymInt& margin) { return holds(margin.sym_ge(0)); });
  TORCH_CHECK_NOT_IMPLEMENTED(fits, "torch_ext: got an input of size ", input.sym_sizes(),
                              ", but this model was optimized for ", wanted,
                              ". Optimize it again with an example of this size.");
}

// `dtypes` holds the ScalarTypes that will do.
void check_dtype(const Tensor& input, at::IntArrayRef dtypes, std::string_view name) {
  if (std::find(dtypes.begin(), dtypes.end(), static_cast<int64_t>(input.scalar_type())) != dtypes.end()) return;
  std::vector<at::ScalarType> wanted;
  for (const int64_t dtype : dtypes) {
    TORCH_CHECK(dtype >= 0 && dtype < c10::NumScalarTypes, "check_dtype: dtypes holds ", dtype, ", which names none");
    wanted.push_back(static_cast<at::ScalarType>(dtype));
  }
  TORCH_CHECK_NOT_IMPLEMENTED(false, "torch_ext: got ", name, " of dtype ", dtype_names(input.scalar_type()),
                              ", but this model was optimized for ", dtype_names(wanted),
                              ". Optimize it again with an example of this dtype.");
}

// `order` lists the dimensions of a dense input, outermost in memory first.
void check_layout(const Tensor& input, at::IntArrayRef order, std::string_view name) {
  bool fits = input.dim() == static_cast<int64_t>(order.size());
  const auto is_a_dimension = [&](int64_t dim) { return dim >= 0 && dim < std::ssize(order); };
  TORCH_CHECK_INDEX(std::ranges::all_of(order, is_a_dimension), "check_layout: order must list dimensions, got ",
                    order);
  c10::SymInt stride = 1;
  for (auto dim = order.rbegin(); fits && dim != order.rend(); ++dim) {
    fits = holds(input.sym_size(*dim).sym_le(1).sym_or(input.sym_stride(*dim).sym_eq(stride)));
    stride *= input.sym_size(*dim);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(fits, "torch_ext: got ", name, " with strides ", input.sym_strides(),
                              ", but this model's result depends on them, and it was optimized for dimensions that lie "
                              "in the order ",
                              order, ". Optimize it again with an example of this layout.");
}

template <auto Function>
void define_check(torch::Library& library, const std::string& schema) {
  const std::string name = schema.substr(0, schema.find('('));
  // Conservative, or TorchScript would remove a call that returns nothing.
  library.def(torch::schema(schema.c_str(), c10::AliasAnalysisKind::CONSERVATIVE), {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(Function)));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_check<check_sizes>(library, "check_sizes(Tensor input, int[] sizes, SymInt[] margins, str wanted) -> ()");
  define_check<check_dtype>(library, "check_dtype(Tensor input, int[] dtypes, str name) -> ()");
  define_check<check_layout>(library, "check_layout(Tensor input, int[] order, str name) -> ()");
}

}  // namespace torch_ext
