#pragma once

#include <cstdint>
#include <string_view>

namespace torch_ext {

enum class Dtype : uint8_t { float32, bfloat16, float16, int64, int32, int8, uint8, boolean, other };

struct DtypeFacts {
  Dtype dtype;
  std::string_view name;
  int64_t bytes;
};
inline constexpr DtypeFacts kDtypes[] = {
    {Dtype::float32, "float32", 4}, {Dtype::bfloat16, "bfloat16", 2}, {Dtype::float16, "float16", 2},
    {Dtype::int64, "int64", 8},     {Dtype::int32, "int32", 4},       {Dtype::int8, "int8", 1},
    {Dtype::uint8, "uint8", 1},     {Dtype::boolean, "bool", 1},      {Dtype::other, "another dtype", 0},
};

constexpr const DtypeFacts& facts_of(Dtype dtype) {
  const DtypeFacts* facts = kDtypes;
  while (facts->dtype != dtype) ++facts;
  return *facts;
}
constexpr int64_t bytes_of(Dtype dtype) { return facts_of(dtype).bytes; }
constexpr std::string_view name_of(Dtype dtype) { return facts_of(dtype).name; }

constexpr bool is_floating(Dtype dtype) {
  return dtype == Dtype::float32 || dtype == Dtype::bfloat16 || dtype == Dtype::float16;
}

// Calls run(T{}) with some T of that many bytes.
template <class Run>
auto with_element_of(int64_t bytes, Run run) {
  return bytes == 1 ? run(uint8_t{}) : bytes == 2 ? run(uint16_t{}) : bytes == 4 ? run(float{}) : run(double{});
}

}  // namespace torch_ext
