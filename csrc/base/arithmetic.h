#pragma once

#include <cstdint>
#include <stdexcept>

namespace torch_ext {

// Forced inline: kernels use these too, and a copy built for one ISA must never serve another.
[[gnu::always_inline]] constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
[[gnu::always_inline]] constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}
[[gnu::always_inline]] constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
[[gnu::always_inline]] constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
[[gnu::always_inline]] constexpr int64_t bounded(int64_t value, int64_t low, int64_t high) {
  return larger(low, smaller(value, high));
}

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
  [[gnu::always_inline]] constexpr int64_t size() const { return end - begin; }
  [[gnu::always_inline]] constexpr bool operator==(const Range&) const = default;
};

// Piece `index` of `total` items cut into `parts` pieces whose sizes differ by at most one.
[[gnu::always_inline]] constexpr Range even_part(int64_t total, int64_t parts, int64_t index) {
  if (total <= INT32_MAX) return {total * index / parts, total * (index + 1) / parts};
  return {static_cast<int64_t>(static_cast<__int128>(total) * index / parts),
          static_cast<int64_t>(static_cast<__int128>(total) * (index + 1) / parts)};
}

// The indices i in [0, count) for which origin + i * step lies in [0, size).
[[gnu::always_inline]] constexpr Range indices_inside(int64_t origin, int64_t step, int64_t count, int64_t size) {
  const int64_t begin = origin >= 0 ? 0 : smaller(count, ceil_div(-origin, step));
  if (origin + (count - 1) * step < size) return {begin, count};
  return {begin, origin >= size ? begin : larger(begin, ceil_div(size - origin, step))};
}

inline int64_t checked_product(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) throw std::overflow_error("torch_ext: a size overflows 64 bits");
  return product;
}

}  // namespace torch_ext
