#define TORCH_EXT_TARGET avx2
#include "simd/avx2.h"

// The simd header comes first.
#include "kernels/tables.h"

namespace torch_ext::avx2 {
extern constinit const CommonKernels kCommon = common_kernels();
extern constinit const IntegerKernels kInteger = integer_kernels();
}  // namespace torch_ext::avx2
