#define TORCH_EXT_TARGET neon
#include "simd/neon.h"

// The simd header comes first.
#include "kernels/tables.h"

namespace torch_ext::neon {
extern constinit const CommonKernels kCommon = common_kernels();
extern constinit const IntegerKernels kInteger = integer_kernels();
}  // namespace torch_ext::neon
