// Threads compute the terms of a block of rows into a buffer. One thread then adds them to the forces
// in entry order, so colliding entries lose nothing, and the thread count changes no bit.
#include "ops/three_body/three_body.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/memory.h"

namespace torch_ext {
namespace {

constexpr int64_t kBlockEntries = 32 << 10;  // and rows; their terms stay in L2. A longer row is a block alone.
constexpr int64_t kSlack = 16;               // elements that a last vector may write past the end
constexpr double kEntryCost = 4;             // vector operations

template <class Index>
void check_rows(const NeighborList<Index>& list) {
  const int64_t* end = list.row_starts + list.points + 1;
  if (list.row_starts[0] != 0 || end[-1] != list.entries) {
    throw std::invalid_argument("row_ptr must run from 0 to len(neighbors) = " + std::to_string(list.entries) +
                                ", but runs from " + std::to_string(list.row_starts[0]) + " to " +
                                std::to_string(end[-1]));
  }
  if (const int64_t* fall = std::is_sorted_until(list.row_starts, end); fall != end) {
    throw std::invalid_argument("row_ptr must be monotonic, but decreases at index " +
                                std::to_string(fall - list.row_starts));
  }
}

template <class Index>
void check_neighbors(const NeighborList<Index>& list, Range entries) {
  // An index is outside if it is negative, or if the last valid one minus it is. Signs alone vectorise.
  using Bits = std::make_unsigned_t<Index>;
  const auto last = static_cast<Bits>(smaller(list.points - 1, std::numeric_limits<Index>::max()));
  const auto signs = [last](Index index) { return static_cast<Bits>(index) | (last - static_cast<Bits>(index)); };
  Bits all = 0;
  for (int64_t entry = entries.begin; entry < entries.end; ++entry) all |= signs(list.neighbors[entry]);
  if (static_cast<Index>(all) >= 0) return;
  const Index* bad = std::find_if(list.neighbors + entries.begin, list.neighbors + entries.end,
                                  [&](Index index) { return static_cast<Index>(signs(index)) < 0; });
  throw std::invalid_argument("neighbors[" + std::to_string(bad - list.neighbors) + "] is " + std::to_string(*bad) +
                              ", out of range for " + std::to_string(list.points) + " points");
}

template <class T, class Index>
struct Block {
  Range rows;
  std::vector<T> row_terms, entry_terms;

  // Takes the next rows of the list, from `first`.
  void take(const NeighborList<Index>& list, int64_t first) {
    const int64_t* starts = list.row_starts;
    const int64_t* limit = starts + smaller(list.points, first + kBlockEntries) + 1;
    const int64_t fitting = std::upper_bound(starts + first, limit, starts[first] + kBlockEntries) - starts - 1;
    rows = {first, bounded(fitting, smaller(first + 1, list.points), list.points)};
  }

  void compute(const Context& context, const T* x, const NeighborList<Index>& list) {
    const Range entries{list.row_starts[rows.begin], list.row_starts[rows.end]};
    check_neighbors(list, entries);
    row_terms.resize(rows.size());
    entry_terms.resize(entries.size() + kSlack);
    const Scratch<T> distances(entries.size() + kSlack);
    const ThreeBodyJob<T, Index> job{
        x, list.row_starts + rows.begin, list.neighbors, rows, row_terms.data(), entry_terms.data(), distances.data()};
    if constexpr (sizeof(Index) == 4) {
      context.floats<T>().three_body_32(job);
    } else {
      context.floats<T>().three_body_64(job);
    }
  }

  void scatter(const NeighborList<Index>& list, T* forces) const {
    const T* term = entry_terms.data();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      forces[row] += row_terms[row - rows.begin];
      for (int64_t entry = list.row_starts[row]; entry < list.row_starts[row + 1]; ++entry)
        forces[list.neighbors[entry]] += *term++;
    }
  }
};

}  // namespace

template <class T, class Index>
void three_body_forces(const Context& context, const T* x, const NeighborList<Index>& list, T* forces) {
  check_rows(list);
  std::fill_n(forces, list.points, T{0});
  const Threads threads = context.threads.worth(static_cast<double>(list.entries) * kEntryCost);
  // In each round, one thread scatters the last round's blocks, while all take this round's as they come free.
  const int64_t per_round = threads.count == 1 ? 1 : 4 * threads.count;
  std::vector<Block<T, Index>> computing(per_round);
  std::vector<Block<T, Index>> computed(per_round);
  for (int64_t row = 0; row < list.points || computed.front().rows.size() > 0; computing.swap(computed)) {
    for (auto& block : computing) {
      block.take(list, row);
      row = block.rows.end;
    }
    std::atomic<int64_t> next = 0;
    threads.split(threads.count, [&](Range thread) {
      if (thread.begin == 0) {
        for (const auto& block : computed) block.scatter(list, forces);
      }
      for (int64_t i = next++; i < per_round; i = next++) computing[i].compute(context, x, list);
    });
  }
}

template void three_body_forces(const Context&, const float*, const NeighborList<int32_t>&, float*);
template void three_body_forces(const Context&, const float*, const NeighborList<int64_t>&, float*);
template void three_body_forces(const Context&, const double*, const NeighborList<int32_t>&, double*);
template void three_body_forces(const Context&, const double*, const NeighborList<int64_t>&, double*);

}  // namespace torch_ext
