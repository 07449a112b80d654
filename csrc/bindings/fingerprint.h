// Tells whether weights are still what they were. A weight is read whole, and its checksum is then kept for as long as
// its write barrier stays armed.
#pragma once

#include "bindings/tensors.h"

namespace torch_ext {

// Of the tensors' addresses, versions, sizes, strides and values.
uint64_t fingerprint(at::TensorList tensors);

// The storages that are read in every call only because other tensors hold them, one of which may be an array's. Python
// can find that out, and arm the rest with the operator `_arm_barriers`.
std::vector<uintptr_t> storages_with_other_holders();
int64_t bytes_read_for_other_holders();  // so far

void forget_checksums();

}  // namespace torch_ext
