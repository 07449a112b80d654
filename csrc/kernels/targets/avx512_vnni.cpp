#define TORCH_EXT_TARGET avx512_vnni
#include "simd/avx512.h"

// The simd header comes first.
#include "kernels/tables.h"

namespace torch_ext::avx512_vnni {
extern constinit const IntegerKernels kInteger = integer_kernels();
}  // namespace torch_ext::avx512_vnni
