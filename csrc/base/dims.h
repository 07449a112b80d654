#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

namespace torch_ext {

inline constexpr int64_t kLargestRank = 8;

// One item for each dimension of a tensor. It never allocates, so planning for a new size is cheap.
template <class T>
class PerDimension {
 public:
  PerDimension() = default;
  PerDimension(std::initializer_list<T> items) { append(items.begin(), items.end()); }
  template <std::input_iterator Iterator>
  PerDimension(Iterator first, Iterator last) {
    append(first, last);
  }
  static PerDimension filled(int64_t count, const T& item) {
    PerDimension result;
    while (result.size() < count) result.push_back(item);
    return result;
  }

  int64_t size() const { return count_; }
  bool empty() const { return count_ == 0; }
  T* begin() { return items_.data(); }
  T* end() { return begin() + count_; }
  const T* begin() const { return items_.data(); }
  const T* end() const { return begin() + count_; }
  T& operator[](int64_t index) { return items_[index]; }
  const T& operator[](int64_t index) const { return items_[index]; }
  T& back() { return items_[count_ - 1]; }
  const T& back() const { return items_[count_ - 1]; }

  void push_back(const T& item) {
    if (count_ == kLargestRank) throw std::invalid_argument("a tensor has more than 8 dimensions");
    items_[count_++] = item;
  }
  void append(auto first, auto last) {
    for (; first != last; ++first) push_back(*first);
  }
  void insert(int64_t index, const T& item) {
    push_back(item);
    std::rotate(begin() + index, end() - 1, end());
  }
  void erase(int64_t index) {
    std::rotate(begin() + index, begin() + index + 1, end());
    --count_;
  }

  bool operator==(const PerDimension& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

 private:
  std::array<T, kLargestRank> items_{};
  int64_t count_ = 0;
};

using Dims = PerDimension<int64_t>;

inline int64_t product_of(const Dims& sizes, int64_t begin = 0, int64_t end = kLargestRank) {
  int64_t product = 1;
  for (int64_t dim = begin; dim < std::min(end, sizes.size()); ++dim) product *= sizes[dim];
  return product;
}

}  // namespace torch_ext
