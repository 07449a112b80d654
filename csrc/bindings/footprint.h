// The cache lines in which some Python objects lie. A network evicts them all, and a walk over those objects would
// then wait for one line after the other.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "base/memory.h"

namespace torch_ext {

class Footprint {
 public:
  void add(pybind11::handle value) {
    add_bytes(reinterpret_cast<uintptr_t>(value.ptr()) - kHeader, 2 * kHeader);
    if (PyDict_Check(value.ptr()) != 0) return add_entries(value);
    if (PyType_Check(value.ptr()) != 0 || Py_TYPE(value.ptr())->tp_dictoffset == 0) return;
    if (PyObject_TypeCheck(value.ptr(), as_type(tensor_type_)) == 0) {
      const auto attributes =
          pybind11::reinterpret_steal<pybind11::object>(PyObject_GenericGetDict(value.ptr(), nullptr));
      return attributes ? add(attributes) : PyErr_Clear();
    }
    // The weights' fingerprint comes next, and reads this.
    add_bytes(tensor_type_.attr("_cdata").attr("__get__")(value).cast<uintptr_t>(), kTensorImplBytes);
  }

  pybind11::bytes addresses() const {
    return {reinterpret_cast<const char*>(lines_.data()), lines_.size() * sizeof(uintptr_t)};
  }

 private:
  static constexpr size_t kHeader = 32;  // bytes on either side of an object's address
  static constexpr size_t kTensorImplBytes = 192, kMostEntryBytes = 1024;

  static PyTypeObject* as_type(pybind11::handle type) { return reinterpret_cast<PyTypeObject*>(type.ptr()); }

  void add_entries(pybind11::handle dict) {
    const auto* table = reinterpret_cast<const PyDictObject*>(dict.ptr());
    if (table->ma_used == 0) return;
    const void* entries = table->ma_values != nullptr ? static_cast<void*>(table->ma_values) : table->ma_keys;
    const auto bytes = pybind11::type::of(pybind11::dict()).attr("__sizeof__")(dict).cast<size_t>();
    add_bytes(reinterpret_cast<uintptr_t>(entries), std::min(bytes - sizeof(PyDictObject), kMostEntryBytes));
  }

  void add_bytes(uintptr_t start, size_t bytes) {
    for (uintptr_t line = start / kCacheLine * kCacheLine; line < start + bytes; line += kCacheLine) {
      if (known_.insert(line).second) lines_.push_back(line);
    }
  }

  const pybind11::object tensor_type_ = pybind11::module_::import("torch").attr("Tensor");
  std::vector<uintptr_t> lines_;
  std::unordered_set<uintptr_t> known_;
};

// Fetches a footprint's lines a little ahead of a walk, since the CPU drops prefetches that come all at once. The
// objects may be gone by now, which does a prefetch no harm.
class Lookahead {
 public:
  Lookahead(std::string_view addresses, size_t steps) : addresses_(addresses), steps_(steps) {}

  void reach(size_t step) {
    const size_t lines = addresses_.size() / sizeof(void*);
    for (const size_t wanted = std::min(lines, lines * step / steps_ + kLinesAhead); fetched_ < wanted; ++fetched_) {
      const void* line = nullptr;
      std::memcpy(static_cast<void*>(&line), &addresses_[fetched_ * sizeof(line)], sizeof(line));
      __builtin_prefetch(line);
    }
  }

 private:
  static constexpr size_t kLinesAhead = 64;

  std::string_view addresses_;
  size_t steps_, fetched_ = 0;
};

}  // namespace torch_ext
