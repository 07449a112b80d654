// For tests: the lane count and dot product of avx512_vnni, in portable code.
#define TORCH_EXT_GENERIC_BYTES 64
#define TORCH_EXT_GENERIC_QUAD_DOT unsigned_bytes
#define TORCH_EXT_TARGET emulated
#include "simd/generic.h"

// The simd header comes first.
#include "kernels/tables.h"

namespace torch_ext::emulated {
extern constinit const CommonKernels kCommon = common_kernels();
extern constinit const IntegerKernels kInteger = integer_kernels();
}  // namespace torch_ext::emulated
