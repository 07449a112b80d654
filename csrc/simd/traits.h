#pragma once

#include <cstdint>

namespace torch_ext {

// What the first operand of an ISA's dot product of four bytes holds. The second one is always signed.
enum class QuadDot : uint8_t { none, unsigned_bytes, signed_bytes };

}  // namespace torch_ext
