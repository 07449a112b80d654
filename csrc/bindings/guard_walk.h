// Checks a capture's guards on a model's objects. Python's interpreter takes several times as long for the same steps.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <string_view>
#include <vector>

#include "bindings/footprint.h"

namespace torch_ext {

// In the order of _frontend/guard_walk.py. The first three reach an object from its parent, and the others test one.
enum class GuardStep : uint8_t {
  attribute,
  item,
  reach_by_call,
  type,
  identity,
  equality,
  length,
  keys,
  lack,
  call,
  none
};

inline pybind11::object reached(GuardStep step, PyObject* parent, PyObject* operand, PyObject* call) {
  return pybind11::reinterpret_steal<pybind11::object>(
      step == GuardStep::attribute ? PyObject_GetAttr(parent, operand)
      : step == GuardStep::item    ? PyObject_GetItem(parent, operand)
                                   : PyObject_CallFunctionObjArgs(operand, parent, call, nullptr));
}

// Also true if the test raises.
inline bool fails(GuardStep step, PyObject* value, PyObject* operand, PyObject* call) {
  static PyObject* const kDict = PyUnicode_InternFromString("__dict__");
  switch (step) {
    case GuardStep::type:
      return reinterpret_cast<PyObject*>(Py_TYPE(value)) != operand;
    case GuardStep::identity:
      return value != operand;
    case GuardStep::equality:
      return PyObject_RichCompareBool(value, operand, Py_NE) != 0;
    case GuardStep::length:
      return PyObject_Size(value) != PyLong_AsSsize_t(operand);
    case GuardStep::keys: {
      const auto keys = pybind11::reinterpret_steal<pybind11::object>(PySequence_List(value));
      return !keys || fails(GuardStep::equality, keys.ptr(), operand, call);
    }
    case GuardStep::lack: {
      const pybind11::object attributes = reached(GuardStep::attribute, value, kDict, call);
      return !attributes || PySequence_Contains(attributes.ptr(), operand) != 0;
    }
    case GuardStep::call: {
      const pybind11::object verdict = reached(GuardStep::reach_by_call, value, operand, call);
      return !verdict || PyObject_IsTrue(verdict.ptr()) != 0;
    }
    default:
      return false;
  }
}

// Each step has a kind and a depth in `codes`, and an operand. The root has the depth 0. Gives the step that fails.
// The first walk that passes leaves its footprint in the empty list `memo`.
inline std::optional<size_t> walk_guards(std::string_view codes, const pybind11::tuple& operands, pybind11::list& memo,
                                         const pybind11::object& root, const pybind11::object& call) {
  std::optional<Footprint> footprint;
  if (memo.empty()) footprint.emplace();
  const pybind11::bytes known = footprint ? pybind11::bytes() : memo[0].cast<pybind11::bytes>();
  const size_t count = std::min(codes.size() / 2, operands.size());
  Lookahead lookahead(known, count);
  std::vector<pybind11::object> path{root};
  for (size_t index = 0; index < count; ++index) {
    lookahead.reach(index);
    const auto step = static_cast<GuardStep>(codes[2 * index]);
    const size_t depth = static_cast<uint8_t>(codes[2 * index + 1]);
    PyObject* const operand = PyTuple_GET_ITEM(operands.ptr(), index);
    const bool reaches = step <= GuardStep::reach_by_call;
    if (reaches) {
      pybind11::object child = reached(step, path.at(depth - 1).ptr(), operand, call.ptr());
      if (footprint && child) footprint->add(child);
      path.resize(depth);
      path.push_back(std::move(child));
    }
    if (reaches ? path.back().ptr() != nullptr : !fails(step, path.at(depth).ptr(), operand, call.ptr())) continue;
    if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0)
      throw pybind11::error_already_set();
    PyErr_Clear();
    return index;
  }
  if (footprint) memo.append(footprint->addresses());
  return std::nullopt;
}

}  // namespace torch_ext
