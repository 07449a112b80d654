// Reads and writes a run of elements as whole vectors, and one that may be partial.
#pragma once

#include "base/arithmetic.h"
#include "simd/vector.h"

namespace torch_ext::TORCH_EXT_TARGET {

struct WholeVector {
  template <class V>
  V read(const void* from) const {
    return load<V>(from);
  }
  template <class V>
  void write(void* to, V value) const {
    store(to, value);
  }
  Floats inside(Floats value, Floats) const { return value; }
};

struct PartialVector {
  int64_t count;
  template <class V>
  V read(const void* from) const {
    return load_first<V>(from, count);
  }
  template <class V>
  void write(void* to, V value) const {
    store_first(to, value, count);
  }
  // `other` in the lanes that lie beyond the run.
  Floats inside(Floats value, Floats other) const {
    return lane_indices<Ints>() < static_cast<int32_t>(count) ? value : other;
  }
};

// Reads and writes the vectors of a tile's row. `last` says how much of the last one is there.
template <int Cols, class Last>
struct RowAccess {
  Last last;
  template <class V>
  V read(const Element<V>* row, int col) const {
    return col + 1 < Cols ? load<V>(row + col * kLanesOf<V>) : last.template read<V>(row + col * kLanesOf<V>);
  }
  template <class V>
  void write(Element<V>* row, int col, V value) const {
    col + 1 < Cols ? store(row + col * kLanesOf<V>, value) : last.write(row + col * kLanesOf<V>, value);
  }
};

// Calls visit(access, index) for each vector of a run of T. A byte takes the lane of a float.
template <class T = float, class Visit>
inline void along(int64_t count, Visit&& visit) {
  constexpr int kStep = smaller(kLanes<T>, kLanes<float>);
  int64_t index = 0;
  for (; index + kStep <= count; index += kStep) visit(WholeVector{}, index);
  if (index < count) visit(PartialVector{count - index}, index);
}

inline Floats read(auto access, const float* from) { return access.template read<Floats>(from); }

}  // namespace torch_ext::TORCH_EXT_TARGET
