// Vector types, and the portable definition of every primitive. An ISA's header sets kVectorBytes,
// kRegisters and kQuadDot, includes this file, and overloads what it has an instruction for.
// A function here cannot see those overloads, so what builds on them goes into math.h or shuffle.h.
// All of it lives in the target's own namespace, so the linker cannot mix code of two ISAs.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>
#include <utility>

namespace torch_ext::TORCH_EXT_TARGET {

template <class T, int Lanes>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));  // NOLINT(modernize-use-using)
};
template <class T, int Lanes>
using VecOf = typename VectorType<T, Lanes>::type;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = VecOf<T, kLanes<T>>;

template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(Element<V>);

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Ints = Vec<int32_t>;
using LaneBytes = VecOf<uint8_t, kLanes<int32_t>>;  // one byte for each lane of Ints
using HalfBytes = VecOf<uint8_t, kLanes<int16_t>>;  // half a vector
using LaneHalves = VecOf<uint16_t, kLanes<int32_t>>;

// Calls body(0) ... body(Count - 1) with no loop left, so that arrays stay in registers.
template <int Count, class Body>
inline void unroll(Body&& body) {
#pragma GCC unroll 64
  for (int index = 0; index < Count; ++index) body(index);
}

// The same, where the index must be a template argument. It takes longer to compile.
template <int Count, class Body>
inline void each_constant(Body&& body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) {
    (body(std::integral_constant<int, Index>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

template <class To, class From>
inline To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class To, class From>
inline To convert(From value) {
  return __builtin_convertvector(value, To);
}

template <class V>
inline V splat(Element<V> value) {
  return value - V{};
}

template <class V>
inline V lane_indices() {
  return []<int... Lane>(std::integer_sequence<int, Lane...>) {
    return V{Lane...};
  }(std::make_integer_sequence<int, kLanesOf<V>>{});
}

// Not memcpy: GCC makes that a move of one huge integer, and then keeps accumulators on the stack.
template <class V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V value;
};

template <class V>
inline V load(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <class V>
inline void store(void* to, V value) {
  static_cast<Unaligned<V>*>(to)->value = value;
}

// Keeps GCC from loading a value again in each instruction that uses it, where instructions can.
template <class V>
inline V in_register(V value) {
  return value;
}

enum class Fetch : uint8_t { near, far, for_writing };  // into L1, or only into L2

// The address may lie outside any object. Without the asm, GCC removes a lambda that only prefetches.
template <Fetch Kind = Fetch::near>
inline void prefetch(const void* base, int64_t bytes = 0) {
  __builtin_prefetch(bits_as<const void*>(bits_as<uintptr_t>(base) + bytes), Kind == Fetch::for_writing ? 1 : 0,
                     Kind == Fetch::far ? 2 : 3);
  __asm__ volatile("");
}

// Copies fewer than 2 * Piece bytes with two overlapping moves.
template <int Piece, int Smallest>
inline void copy_short(char* to, const char* from, int64_t bytes) {
  if (bytes >= Piece) {
    __builtin_memcpy(to, from, Piece);
    __builtin_memcpy(to + bytes - Piece, from + bytes - Piece, Piece);
  } else if constexpr (Piece > Smallest) {
    copy_short<Piece / 2, Smallest>(to, from, bytes);
  }
}

// Touches only the first `count` lanes in memory, 0 <= count <= lanes. The others load as zero.
template <class V>
inline V load_first(const void* from, int64_t count) {
  if (count == kLanesOf<V>) return load<V>(from);
  constexpr int kSize = sizeof(Element<V>);
  V value{};
  copy_short<sizeof(V) / 2, kSize>(reinterpret_cast<char*>(&value), static_cast<const char*>(from), count * kSize);
  return value;
}

template <class V>
inline void store_first(void* to, V value, int64_t count) {
  if (count == kLanesOf<V>) return store(to, value);
  constexpr int kSize = sizeof(Element<V>);
  copy_short<sizeof(V) / 2, kSize>(static_cast<char*>(to), reinterpret_cast<const char*>(&value), count * kSize);
}

// a * b + c, rounded once where the CPU can.
template <class V>
inline V fma(V a, V b, V c) {
  return a * b + c;
}

// Both give `b` if either is NaN.
template <class V>
inline V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
inline V min(V a, V b) {
  return a < b ? a : b;
}

template <std::same_as<LaneBytes> V>
inline Ints widen(V bytes) {
  return convert<Ints>(convert<VecOf<uint16_t, kLanes<int32_t>>>(bytes));
}

template <std::same_as<HalfBytes> V>
inline Vec<int16_t> widen_to_int16(V bytes) {
  return convert<Vec<int16_t>>(bytes);
}

template <std::same_as<LaneHalves> V>
inline Floats from_bfloat16(V halves) {
  return bits_as<Floats>(convert<Ints>(halves) << 16);
}

template <std::same_as<LaneHalves> V>
inline Floats from_float16(V halves) {
  constexpr int32_t kExponents = (127 - 15) << 23;  // between the two biases
  const Ints bits = convert<Ints>(halves);
  const Ints size = bits & 0x7FFF;
  const Ints normal = (size << 13) + kExponents + ((size >= 0x7C00) & kExponents);
  const Ints subnormal = bits_as<Ints>(convert<Floats>(size) * 0x1p-24F);
  return bits_as<Floats>((size < 0x400 ? subnormal : normal) | (bits >> 15 << 31));
}

template <std::same_as<Floats> V>
inline V sqrt(V x) {
  unroll<kLanesOf<V>>([&](int lane) { x[lane] = __builtin_sqrtf(x[lane]); });
  return x;
}

// Keeps the low byte of each lane.
template <std::same_as<Ints> V>
inline LaneBytes narrow(V value) {
  return convert<LaneBytes>(convert<VecOf<uint16_t, kLanes<int32_t>>>(value));
}

// A byte is round(clamp(y, low, high)) + zero_point, and the bounds keep that in the range of uint8 or int8.
struct ByteBounds {
  float low, high;
  int32_t zero_point;
  int32_t whole_low;  // rounded
};

// Each lane of `sum` gains the dot product of the two int16 in that lane of `a` and `b`.
template <std::same_as<Ints> V>
inline V dot_pairs(V sum, V a, V b) {
  return sum + ((a << 16) >> 16) * ((b << 16) >> 16) + (a >> 16) * (b >> 16);
}

// The same for four uint8 in `a`, or int8 where kQuadDot says so, and four int8 in `b`. Nothing saturates.
template <std::same_as<Ints> V>
inline V dot_quads(V sum, V a, V b) {
  unroll<4>([&](auto byte) { sum += ((a >> (8 * byte)) & 255) * ((b << (24 - 8 * byte)) >> 24); });
  return sum;
}

// One operand for all lanes, as the functions of math.h that multiply by a unit take it.
template <class V>
inline V load_unit(const void* unit) {
  return splat<V>(load<Element<V>>(unit));
}

// Lane i of the result is lane indices[i] of `value`.
template <std::same_as<Ints> V>
inline V permute(V value, V indices) {
  V result{};
  unroll<kLanesOf<V>>([&](auto lane) { result[lane] = value[indices[lane]]; });
  return result;
}

template <std::same_as<Ints> V>
inline bool any(V mask) {
  int32_t bits = 0;
  unroll<kLanesOf<V>>([&](auto lane) { bits |= mask[lane]; });
  return bits != 0;
}

// Bit i is set unless lane i is zero. NaN is not zero.
template <std::same_as<Floats> V>
inline uint64_t nonzero_lanes(V value) {
  uint64_t bits = 0;
  unroll<kLanesOf<V>>([&](int lane) { bits |= uint64_t{value[lane] != 0} << lane; });
  return bits;
}

// Lane i of the result is table[indices[i]]. Separate loads, as gather instructions are microcoded on many CPUs.
template <class T, class Index>
inline Vec<T> gather(const T* table, const Index* indices) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Vec<T>{table[indices[Lane]]...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// Puts one byte from memory into each lane, at byte `position`, which is zero so far.
template <std::same_as<Ints> V>
inline V insert_bytes(V lanes, const uint8_t* bytes, int position) {
  return lanes | (widen(load<LaneBytes>(bytes)) << (8 * position));
}

}  // namespace torch_ext::TORCH_EXT_TARGET
