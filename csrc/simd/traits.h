#pragma once

#include <cstdint>

namespace torch_ext {

// What the first operand of an ISA's dot product of four bytes holds. The second one is always signed.
// A `saturating` one takes unsigned bytes, and clamps the sum of each two products to int16.
enum class QuadDot : uint8_t { none, saturating, unsigned_bytes, signed_bytes };

constexpr bool is_exact(QuadDot dot) { return dot == QuadDot::unsigned_bytes || dot == QuadDot::signed_bytes; }

}  // namespace torch_ext
