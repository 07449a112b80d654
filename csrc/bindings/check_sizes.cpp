// An optimized model holds one path through the original's Python. This refuses inputs that would have
// taken another. It is an operator so that tracing, scripting and export all keep it.
#include <algorithm>

#include "bindings/runtime.h"

namespace torch_ext {
namespace {

// `sizes` holds -1 where any size will do. Each of `margins` must be non-negative.
void check_sizes(const Tensor& input, at::IntArrayRef sizes, c10::SymIntArrayRef margins, std::string_view wanted) {
  const auto holds = [](const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); };
  bool fits = input.dim() == static_cast<int64_t>(sizes.size());
  for (int64_t dim = 0; fits && dim < input.dim(); ++dim)
    fits = sizes[dim] < 0 || holds(input.sym_size(dim).sym_eq(sizes[dim]));
  fits = fits && std::all_of(margins.begin(), margins.end(),
                             [&](const c10::SymInt& margin) { return holds(margin.sym_ge(0)); });
  TORCH_CHECK(fits, "torch_ext: got an input of size ", input.sym_sizes(), ", but this model was optimized for ",
              wanted, ". Optimize it again with an example of this size.");
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  // Conservative, or TorchScript would remove a call that returns nothing.
  library.def(torch::schema("check_sizes(Tensor input, int[] sizes, SymInt[] margins, str wanted) -> ()",
                            c10::AliasAnalysisKind::CONSERVATIVE),
              {at::Tag::pt2_compliant_tag});
  library.impl("check_sizes", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(check_sizes)));
  library.impl("check_sizes", torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace torch_ext
