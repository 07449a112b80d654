#include "ops/reduce/reduce.h"

#include <array>
#include <functional>

namespace torch_ext {
namespace {

// Memory binds these loops, so the compiler's own vectors will do.
constexpr int64_t kColumns = 64;  // that are reduced side by side
constexpr int64_t kChains = 8;    // of additions along one row

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, float>, double, int64_t>;

template <class T>
Wide<T> sum_of_row(const T* values, int64_t count, auto term) {
  std::array<Wide<T>, kChains> chains{};
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains) {
    for (int64_t chain = 0; chain < kChains; ++chain) chains[chain] += term(values[i + chain]);
  }
  for (; i < count; ++i) chains[0] += term(values[i]);
  for (int64_t chain = 1; chain < kChains; ++chain) chains[0] += chains[chain];
  return chains[0];
}

template <class T>
void add_up(const Reduce& p, const T* input, T* output, int64_t columns, auto term) {
  std::array<Wide<T>, kColumns> sums;
  std::fill_n(sums.begin(), columns, 0);
  const bool runs = p.reduction == Reduction::cumsum;
  if (p.inner == 1 && !runs) sums[0] = sum_of_row(input, p.length, term);
  for (int64_t i = 0; (p.inner > 1 || runs) && i < p.length; ++i) {
    for (int64_t c = 0; c < columns; ++c) sums[c] += term(input[i * p.inner + c]);
    for (int64_t c = 0; runs && c < columns; ++c) output[i * p.inner + c] = static_cast<T>(sums[c]);
  }
  for (int64_t c = 0; !runs && c < columns; ++c)
    output[c] = static_cast<T>(p.reduction == Reduction::mean ? sums[c] / static_cast<Wide<T>>(p.length) : sums[c]);
}

template <class T, bool Largest>
void find_extremes(const Reduce& p, const T* input, void* output, int64_t first, int64_t columns) {
  std::array<T, kColumns> best;
  std::array<int64_t, kColumns> places;
  std::copy_n(input, columns, best.begin());
  std::fill_n(places.begin(), columns, 0);
  const bool gives_values = p.reduction == Reduction::max || p.reduction == Reduction::min;
  for (int64_t i = 1; i < p.length; ++i) {
    if (gives_values && columns > 1) {  // without a branch, the columns become vectors
      for (int64_t c = 0; c < columns; ++c) {
        const T value = input[i * p.inner + c];
        // NOLINTNEXTLINE(misc-redundant-expression,readability-implicit-bool-conversion)
        const bool wins = (Largest ? value > best[c] : value < best[c]) | (value != value);
        best[c] = wins ? value : best[c];
      }
      continue;
    }
    for (int64_t c = 0; c < columns; ++c) {
      const T value = input[i * p.inner + c];
      // NOLINTNEXTLINE(misc-redundant-expression)
      if ((Largest ? value <= best[c] : value >= best[c]) || best[c] != best[c]) continue;
      best[c] = value;
      places[c] = i;
    }
  }
  if (gives_values) {
    std::copy_n(best.begin(), columns, static_cast<T*>(output) + first);
  } else {
    std::copy_n(places.begin(), columns, static_cast<int64_t*>(output) + first);
  }
}

template <class T>
void reduce_items(const Reduce& p, Range items, const Buffers& buffers) {
  const int64_t pieces = ceil_div(p.inner, kColumns);
  for (int64_t item = items.begin; item < items.end; ++item) {
    const int64_t column = item % pieces * kColumns;
    const int64_t columns = smaller(kColumns, p.inner - column);
    const int64_t from = item / pieces * p.length * p.inner + column;
    const int64_t to = p.reduction == Reduction::cumsum ? from : item / pieces * p.inner + column;
    const T* const input = static_cast<const T*>(buffers.inputs[0]) + from;
    switch (p.reduction) {
      case Reduction::sum:
      case Reduction::mean:
      case Reduction::cumsum:
        add_up(p, input, static_cast<T*>(buffers.output) + to, columns, std::identity());
        break;
      case Reduction::sum_of_squares:
        add_up(p, input, static_cast<T*>(buffers.output) + to, columns, [](T x) { return x * x; });
        break;
      case Reduction::max:
      case Reduction::argmax:
        find_extremes<T, true>(p, input, buffers.output, to, columns);
        break;
      case Reduction::min:
      case Reduction::argmin:
        find_extremes<T, false>(p, input, buffers.output, to, columns);
        break;
    }
  }
}

}  // namespace

Prepared prepare_reduce(const Context& context, const Reduce& reduce) {
  const auto work = static_cast<double>(reduce.outer * reduce.length * reduce.inner);
  return split_layer(context, "reduce", reduce.outer * ceil_div(reduce.inner, kColumns), work,
                     [reduce](Range items, const Buffers& buffers) {
                       (reduce.integers ? reduce_items<int64_t> : reduce_items<float>)(reduce, items, buffers);
                     });
}

}  // namespace torch_ext
