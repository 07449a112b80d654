#define TORCH_EXT_TARGET avx512
#include "simd/avx512.h"

// The simd header comes first.
#include "kernels/tables.h"

namespace torch_ext::avx512 {
extern constinit const CommonKernels kCommon = common_kernels();
extern constinit const IntegerKernels kInteger = integer_kernels();
}  // namespace torch_ext::avx512
