#pragma once

#include <cstdint>

namespace torch_ext {

// In the order in which TORCH_EXT_ISA caps them.
enum class Isa : uint8_t { generic, neon, neon_dot, sse, avx2, avx2_vnni, avx512, avx512_vnni, amx };

// True if both the CPU and the operating system can run the instruction set.
bool cpu_supports(Isa isa);

// False where a 64-byte multiply runs as two halves, and so is no faster than two narrower ones.
bool cpu_has_wide_multipliers();

// True where 64-byte additions have units of their own, which run beside the multipliers.
bool cpu_has_separate_adders();

// An Intel core with AVX-512 runs all of it on the two ports that multiply, and reads L3 hardly faster than memory.
bool cpu_is_xeon();

// That many bytes of one core's second-level cache, which blocks of work are sized by.
int64_t share_of_l2(double share);

// Tells the core that this thread is spinning.
void pause_briefly();

}  // namespace torch_ext
