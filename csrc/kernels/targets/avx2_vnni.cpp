#define TORCH_EXT_TARGET avx2_vnni
#include "simd/avx2.h"

// The simd header comes first.
#include "kernels/tables.h"

namespace torch_ext::avx2_vnni {
extern constinit const IntegerKernels kInteger = integer_kernels();
}  // namespace torch_ext::avx2_vnni
