#include "base/cpu.h"

#include "base/arithmetic.h"
#include "base/system.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace torch_ext {

#ifdef __x86_64__
namespace {

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Leaf cpuid(unsigned leaf, unsigned subleaf) {
  Leaf result;
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

// The register files that the operating system saves on a context switch.
unsigned saved_registers() {
  if (!has(cpuid(1, 0).ecx, bit_OSXSAVE)) return 0;
  unsigned low = 0;
  unsigned high = 0;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

constexpr unsigned kFamilyBits = 0x0ff00f00;
constexpr unsigned kZen4Family = 0x00a00f00;
constexpr unsigned kZen5Family = 0x00b00f00;

constexpr unsigned kYmmState = 0x06;
constexpr unsigned kZmmState = 0xe6;
constexpr unsigned kTileState = 0x60000;
constexpr unsigned kAmxBits = 0x3400000;  // tiles, bfloat16 and int8, which GCC and Clang name differently

}  // namespace

bool cpu_supports(Isa isa) {
  const Leaf basic = cpuid(1, 0);
  const Leaf extended = cpuid(7, 0);
  switch (isa) {
    case Isa::generic:
      return true;
    case Isa::sse:
      return has(basic.ecx, bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2);
    case Isa::avx2:
      return has(saved_registers(), kYmmState) && has(basic.ecx, bit_AVX | bit_FMA | bit_F16C) &&
             has(extended.ebx, bit_AVX2);
    case Isa::avx2_vnni:
      return cpu_supports(Isa::avx2) && extended.eax >= 1 && has(cpuid(7, 1).eax, bit_AVXVNNI);
    case Isa::avx512:
      return cpu_supports(Isa::avx2) && has(saved_registers(), kZmmState) &&
             has(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL | bit_BMI2);
    case Isa::avx512_vnni:
      return cpu_supports(Isa::avx512) && has(extended.ecx, bit_AVX512VNNI);
    case Isa::amx:
      return cpu_supports(Isa::avx512_vnni) && has(saved_registers(), kTileState) && has(extended.edx, kAmxBits) &&
             has(cpuid(7, 1).eax, bit_AVX512BF16) && system_allows_amx();
    default:
      return false;
  }
}

bool cpu_has_separate_adders() {
  static const bool separate = cpu_supports(Isa::avx512) && (cpuid(1, 0).eax & kFamilyBits) == kZen5Family;
  return separate;
}

bool cpu_has_wide_multipliers() {
  // No flag says so. Zen 4 is the only server core that halves them, and no Intel core with AVX-512 is of its family.
  static const bool wide = cpu_supports(Isa::avx512) && (cpuid(1, 0).eax & kFamilyBits) != kZen4Family;
  return wide;
}

bool cpu_is_xeon() {
  static const bool xeon = cpu_supports(Isa::avx512) && cpuid(0, 0).ebx == signature_INTEL_ebx;
  return xeon;
}

void pause_briefly() { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
void pause_briefly() { __asm__ volatile("isb"); }  // `yield` does nothing on most cores
bool cpu_supports(Isa isa) { return isa <= Isa::neon || (isa == Isa::neon_dot && system_has_arm_dot_product()); }
bool cpu_has_wide_multipliers() { return false; }
bool cpu_has_separate_adders() { return false; }
bool cpu_is_xeon() { return false; }
#else
void pause_briefly() {}
bool cpu_supports(Isa isa) { return isa == Isa::generic; }
bool cpu_has_wide_multipliers() { return false; }
bool cpu_has_separate_adders() { return false; }
bool cpu_is_xeon() { return false; }
#endif

int64_t share_of_l2(double share) {
  // Blocks gain nothing beyond these bounds. A system that does not tell gets the lower one.
  static const int64_t bytes = bounded(system_l2_bytes(), 512 << 10, 2 << 20);
  return static_cast<int64_t>(share * static_cast<double>(bytes));
}

}  // namespace torch_ext
