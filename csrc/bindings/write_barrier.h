// A write barrier tells whether PyTorch has handed out a writable pointer to a storage since it was armed. Every
// operator that writes asks for one, through `.data` too, and so do `numpy()` and DLPack.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext::write_barrier {

// False for memory that can change with no help from PyTorch: a NumPy array's, or what another process shares.
bool can_arm(const c10::StorageImpl& storage);

// True if more than the tensor and its base hold its storage. An array that views it is such a holder.
bool has_other_holders(const at::Tensor& tensor);

void arm(c10::StorageImpl& storage);
bool is_armed(const c10::StorageImpl& storage);

// Checkpoints are slices of a mapped file, and only Python can make a slice to know them by.
void recognize_slices_like(const c10::StorageImpl& slice);

}  // namespace torch_ext::write_barrier
