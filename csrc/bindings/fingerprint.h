// Tells whether weights are still what they were.
#pragma once

#include "bindings/tensors.h"

namespace torch_ext {

// Inference tensors have no version. Modules report their own loads, but a user's model does not: `thorough` reads
// such tensors whole.
enum class Reading : uint8_t { samples, thorough };

// A version tells of most writes. Batch norm bumps none for its statistics, so vectors are read whole, and samples
// catch a write to all of a matrix through .data or NumPy.
uint64_t fingerprint(at::TensorList tensors, Reading reading);

}  // namespace torch_ext
