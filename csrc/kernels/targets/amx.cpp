#define TORCH_EXT_TARGET amx
#include "simd/amx.h"

// The simd header comes first.
#include "kernels/matrix_gemm.h"
#include "kernels/target.h"

namespace torch_ext::amx {
extern constinit const MatrixKernels kMatrix = {
    MatrixGemm<ByteQuads>::run, {kLanes<float>, kPanelVectors, MatrixGemm<Bfloat16Pairs>::run}, round_to_bfloat16};
}  // namespace torch_ext::amx
