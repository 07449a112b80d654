#pragma once

#include "ops/context.h"

namespace torch_ext {

template <class Index>
struct NeighborList {
  const int64_t* row_starts;  // one for each point, and one more
  const Index* neighbors;
  int64_t points;
  int64_t entries;
};

// Throws std::invalid_argument if the list is malformed.
template <class T, class Index>
void three_body_forces(const Context& context, const T* x, const NeighborList<Index>& list, T* forces);

}  // namespace torch_ext
