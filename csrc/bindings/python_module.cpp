#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <unordered_map>

#include "bindings/controls.h"
#include "bindings/guard_walk.h"

namespace {

// Each live instance, and whether a Python container holds it. No other thread runs meanwhile, which could otherwise
// find a reference of ours to a tuple that it is still building.
pybind11::list instances_of(const pybind11::type& kind) {
  using Found = std::unordered_map<PyObject*, bool>;
  const pybind11::list objects = pybind11::module_::import("gc").attr("get_objects")();
  Found found;
  for (const pybind11::handle object : objects) {
    if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(kind.ptr())) != 0) found[object.ptr()] = false;
  }
  const auto visit = [](PyObject* item, void* table) {
    const auto entry = static_cast<Found*>(table)->find(item);
    if (entry != static_cast<Found*>(table)->end()) entry->second = true;
    return 0;
  };
  for (const pybind11::handle object : objects) Py_TYPE(object.ptr())->tp_traverse(object.ptr(), visit, &found);
  pybind11::list result;
  for (const auto& [object, is_contained] : found)
    result.append(pybind11::make_tuple(pybind11::handle(object), is_contained));
  return result;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using namespace torch_ext::controls;
  module.def("target", target);
  module.def("targets", targets);
  module.def("set_strict", set_strict);
  module.def("is_strict", is_strict);
  module.def("clear_cache", clear_cache);
  module.def("forget_weights", forget_weights);
  module.def("recognize_slices_like", recognize_slices_like);
  module.def("storages_with_other_holders", storages_with_other_holders);
  module.def("bytes_read_for_other_holders", bytes_read_for_other_holders);
  module.def("instances_of", instances_of);
  module.def("walk_guards", torch_ext::walk_guards);
  module.def("register_program", register_program);
  module.def("release_program", release_program);
  module.def("start_appending", start_appending);
  module.def("finish_appending", finish_appending);
  module.def("release_threads", release_threads);
  module.def("packed_bytes", packed_bytes);
  module.def("recycled_bytes", recycled_bytes);
  module.def("arena_bytes", arena_bytes);
  pybind11::class_<TimedStage>(module, "TimedStage")
      .def_readonly("name", &TimedStage::name)
      .def_readonly("kind", &TimedStage::kind)
      .def_readonly("algorithm", &TimedStage::algorithm)
      .def_readonly("source", &TimedStage::from)
      .def_readonly("result", &TimedStage::to)
      .def_readonly("seconds", &TimedStage::seconds)
      .def_readonly("flops", &TimedStage::flops)
      .def_readonly("bytes", &TimedStage::bytes)
      .def_readonly("tasks", &TimedStage::tasks)
      .def_readonly("threads", &TimedStage::threads)
      .def_readonly("waits_for", &TimedStage::waits_for);
  module.def("start_timing", start_timing, pybind11::arg("alone") = false);
  module.def("stop_timing", stop_timing);
  module.def("set_logging", set_logging);
  module.def("take_logged_operators", [] {
    pybind11::list rows;
    for (const auto& [name, result, inputs] : take_logged_operators())
      rows.append(pybind11::make_tuple(name, result, inputs));
    return rows;
  });
  module.def("force_target", force_target);
  module.def("force_algorithm", force_algorithm);
  module.def("force_chaining", force_chaining);
  module.def("guard_outputs", guard_outputs);
  module.def("algorithms", algorithms);
  module.def("latest_algorithm", latest_algorithm);
  module.def("results_made", results_made);
  module.def("plans_made", plans_made);
  module.def("sparse_products", sparse_products);
  module.def("paired_products", paired_products);
  module.def("threads_that_run", threads_that_run);
  module.def("run_peak_loop", run_peak_loop);
}
