#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/controls.h"

PYBIND11_MODULE(_C, module) {
  using namespace torch_ext::controls;
  module.def("target", target);
  module.def("targets", targets);
  module.def("set_strict", set_strict);
  module.def("is_strict", is_strict);
  module.def("clear_cache", clear_cache);
  module.def("forget_weight", forget_weight);
  module.def("release_threads", release_threads);
  module.def("packed_bytes", packed_bytes);
  module.def("recycled_bytes", recycled_bytes);
  module.def("arena_bytes", arena_bytes);
  module.def("start_timing", start_timing);
  module.def("stop_timing", [] {
    pybind11::list rows;
    for (const auto& [name, kind, algorithm, from, to, seconds, flops, bytes] : stop_timing())
      rows.append(pybind11::make_tuple(name, kind, algorithm, from, to, seconds, flops, bytes));
    return rows;
  });
  module.def("force_target", force_target);
  module.def("force_algorithm", force_algorithm);
  module.def("guard_outputs", guard_outputs);
  module.def("algorithms", algorithms);
  module.def("latest_algorithm", latest_algorithm);
  module.def("sparse_products", sparse_products);
  module.def("threads_that_run", threads_that_run);
  module.def("run_peak_loop", run_peak_loop);
}
