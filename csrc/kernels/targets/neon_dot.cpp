#define TORCH_EXT_TARGET neon_dot
#include "simd/neon.h"

// The simd header comes first.
#include "kernels/tables.h"

namespace torch_ext::neon_dot {
extern constinit const IntegerKernels kInteger = integer_kernels();
}  // namespace torch_ext::neon_dot
