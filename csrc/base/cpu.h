#pragma once

#include <cstdint>

namespace torch_ext {

// In the order in which TORCH_EXT_ISA caps them.
enum class Isa : uint8_t { generic, sse, avx2, avx2_vnni, avx512, avx512_vnni };

// True if both the CPU and the operating system can run the instruction set.
bool cpu_supports(Isa isa);

}  // namespace torch_ext
