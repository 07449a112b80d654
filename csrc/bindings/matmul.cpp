#include "ops/matmul/matmul.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "bindings/checks.h"

namespace torch_ext {
namespace {

SymSizes product_sizes(const Checks& checks, const Tensor& a, const Tensor& b) {
  checks.rank("a", a, 3, "(batch, n, m)");
  checks.rank("b", b, 3, "(batch, m, p)");
  checks.dtype("a", a, {at::kFloat, at::kDouble});
  checks.dtype("b", b, {a.scalar_type()});
  checks.sizes("b", b, {a.sym_size(0), a.sym_size(2), b.sym_size(2)});
  return {a.sym_size(0), a.sym_size(1), b.sym_size(2)};
}

double real_number(const char* op, const char* name, const at::Scalar& value) {
  TORCH_CHECK(!value.isComplex(), op, ": ", name, " must be a real number, got ", value);
  return value.toDouble();
}

template <class T>
Matrices<T> matrices_of(const Tensor& tensor, T* data) {
  // A dimension of size 1 may carry any stride.
  const auto stride = [&](int dim) { return tensor.size(dim) == 1 ? 1 : tensor.stride(dim); };
  return {data, stride(0), stride(1), stride(2)};
}

// c = alpha a b + beta c
void accumulate(const Tensor& c, const Tensor& a, const Tensor& b, double beta, double alpha) {
  if (a.size(2) == 0 || alpha == 0) {  // as in BLAS, the operands are then not read
    beta == 0 ? c.zero_() : c.mul_(beta);
  } else if (c.stride(2) == 1 || c.size(2) == 1) {
    with_float_type(a.scalar_type(), [&]<class T>(T) {
      matmul<T>(aten_context(), {matrices_of(a, a.const_data_ptr<T>()), matrices_of(b, b.const_data_ptr<T>()),
                                 matrices_of(c, c.mutable_data_ptr<T>()), a.size(0), a.size(1), a.size(2), b.size(2),
                                 static_cast<T>(alpha), static_cast<T>(beta)});
    });
  } else if (c.stride(1) == 1) {
    accumulate(c.mT(), b.mT(), a.mT(), beta, alpha);
  } else {
    const Tensor dense = c.contiguous();
    accumulate(dense, a, b, beta, alpha);
    c.copy_(dense);
  }
}

Tensor bmm(const Tensor& a, const Tensor& b) {
  const Checks checks("bmm", a);
  const SymSizes sizes = product_sizes(checks, a, b);
  Tensor c = new_output(checks.op, a, sizes, a.scalar_type());
  if (has_work(c)) accumulate(c, a, b, 0, 1);
  return c;
}

Tensor baddbmm(const Tensor& c, const Tensor& a, const Tensor& b, const at::Scalar& beta, const at::Scalar& alpha) {
  const Checks checks("baddbmm", c);
  const SymSizes sizes = product_sizes(checks, a, b);
  checks.dtype("c", c, {a.scalar_type()});
  TORCH_CHECK(at::is_expandable_to(c.sym_sizes(), sizes), "baddbmm: c must broadcast to size ",
              c10::SymIntArrayRef(sizes), ", got ", c.sym_sizes());
  Tensor result = new_output(checks.op, a, sizes, a.scalar_type());
  if (!has_work(result)) return result;
  const double kept = real_number(checks.op, "beta", beta);
  if (kept != 0) result.copy_(c);
  accumulate(result, a, b, kept, real_number(checks.op, "alpha", alpha));
  return result;
}

// The offsets of a tensor's dimensions, largest stride first.
struct Lattice {
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> steps;  // stride, and the number of steps along it

  explicit Lattice(std::initializer_list<Tensor> tensors) {
    for (const Tensor& tensor : tensors) {
      for (int dim = 0; dim < 3; ++dim) {
        if (tensor.size(dim) > 1 && tensor.stride(dim) > 0)
          steps.emplace_back(tensor.stride(dim), tensor.size(dim) - 1);
      }
    }
    std::sort(steps.rbegin(), steps.rend());
  }

  int64_t reach(size_t from = 0) const {
    int64_t total = 0;
    for (size_t i = from; i < steps.size(); ++i) total += steps[i].first * steps[i].second;
    return total;
  }

  // True if steps along dimensions `from` onwards can add up to `offset`.
  bool holds(int64_t offset, size_t from = 0) const {
    if (from == steps.size() || offset < 0) return offset == 0;
    auto [stride, count] = steps[from];
    for (++from; from < steps.size() && steps[from].first == stride; ++from) count += steps[from].second;
    const int64_t rest = reach(from);
    for (int64_t i = smaller(count, offset / stride); i >= 0 && offset - i * stride <= rest; --i) {
      if (holds(offset - i * stride, from)) return true;
    }
    return false;
  }
};

// Exact, so that interleaved slices of one buffer are accepted.
bool overlap(const Tensor& c, const Tensor& other) {
  if (other.numel() == 0) return false;
  const int64_t bytes =
      reinterpret_cast<intptr_t>(other.const_data_ptr()) - reinterpret_cast<intptr_t>(c.const_data_ptr());
  return Lattice({c, other}).holds(bytes / c.element_size() + Lattice({other}).reach());
}

// Each dimension must step past all that the smaller ones reach.
bool overlaps_itself(const Tensor& c) {
  const Lattice lattice({c});
  for (size_t i = 0; i < lattice.steps.size(); ++i) {
    if (lattice.steps[i].first <= lattice.reach(i + 1)) return true;
  }
  return at::has_internal_overlap(c) == at::MemOverlap::Yes;
}

Tensor& baddbmm_in_place(Tensor& c, const Tensor& a, const Tensor& b, const at::Scalar& beta, const at::Scalar& alpha) {
  const Checks checks("baddbmm_", c);
  checks.sizes("c", c, product_sizes(checks, a, b));
  checks.dtype("c", c, {a.scalar_type()});
  if (!has_work(c)) return c;
  TORCH_CHECK(!overlaps_itself(c), "baddbmm_: c has elements that overlap in memory; clone it first");
  TORCH_CHECK(!overlap(c, a) && !overlap(c, b),
              "baddbmm_: c overlaps a or b in memory; clone one of them, or use baddbmm");
  accumulate(c, a, b, real_number(checks.op, "beta", beta), real_number(checks.op, "alpha", alpha));
  return c;
}

// What torch.compile and torch.export trace in place of the mutation.
Tensor& functional_baddbmm(Tensor& c, const Tensor& a, const Tensor& b, const at::Scalar& beta,
                           const at::Scalar& alpha) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("torch_ext::baddbmm", "").typed<decltype(baddbmm)>();
  return c.copy_(op.call(c, a, b, beta, alpha));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_operator<bmm>(library, "bmm(Tensor a, Tensor b) -> Tensor");
  define_operator<baddbmm>(library,
                           "baddbmm(Tensor c, Tensor a, Tensor b, *, Scalar beta=1, Scalar alpha=1) -> Tensor");
  define_operator<baddbmm_in_place>(
      library, "baddbmm_(Tensor(a!) c, Tensor a, Tensor b, *, Scalar beta=1, Scalar alpha=1) -> Tensor(a!)");
  library.impl("baddbmm_", torch::dispatch(c10::DispatchKey::ADInplaceOrView,
                                           torch::autograd::autogradNotImplementedInplaceOrViewFallback()));
  library.impl("baddbmm_", torch::dispatch(c10::DispatchKey::Functionalize, TORCH_FN(functional_baddbmm)));
}

}  // namespace torch_ext
