#include "ops/three_body/three_body.h"

#include "bindings/checks.h"

namespace torch_ext {
namespace {

Tensor three_body(const Tensor& x, const Tensor& row_ptr, const Tensor& neighbors) {
  const Checks checks("three_body_forces", x);
  checks.rank("x", x, 1, "(points)");
  checks.rank("neighbors", neighbors, 1, "(entries)");
  checks.dtype("x", x, {at::kFloat, at::kDouble});
  checks.dtype("row_ptr", row_ptr, {at::kInt, at::kLong});
  checks.dtype("neighbors", neighbors, {at::kInt, at::kLong});
  checks.sizes("row_ptr", row_ptr, {x.sym_size(0) + 1});
  Tensor forces = new_output(checks.op, x, x.sym_sizes(), x.scalar_type());
  if (!forces.is_cpu()) return forces;
  const Tensor points = x.contiguous();
  const Tensor starts = row_ptr.to(at::kLong).contiguous();
  const Tensor entries = neighbors.contiguous();
  const auto run = [&]<class Index>(Index) {
    const NeighborList<Index> list{starts.const_data_ptr<int64_t>(), entries.const_data_ptr<Index>(), x.size(0),
                                   entries.size(0)};
    with_float_type(x.scalar_type(), [&]<class T>(T) {
      three_body_forces(aten_context(), points.const_data_ptr<T>(), list, forces.mutable_data_ptr<T>());
    });
  };
  as_operator(checks.op, [&] { entries.scalar_type() == at::kInt ? run(int32_t{}) : run(int64_t{}); });
  return forces;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_operator<three_body>(library, "three_body_forces(Tensor x, Tensor row_ptr, Tensor neighbors) -> Tensor");
}

}  // namespace torch_ext
