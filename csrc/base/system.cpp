#include "base/system.h"

#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace torch_ext {

int64_t system_l2_bytes() { return sysconf(_SC_LEVEL2_CACHE_SIZE); }

bool system_has_arm_dot_product() {
#ifdef __aarch64__
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

bool system_allows_amx() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023;  // older headers lack both
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

void system_prefer_huge_pages(void* start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

}  // namespace torch_ext
