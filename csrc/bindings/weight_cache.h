// Keeps packed weights beside the plain tensors that they come from, so that saved models hold only those.
#pragma once

#include <memory>
#include <string>

#include "bindings/tensors.h"
#include "ops/conv/packed_weights.h"

namespace torch_ext {

// The packings of this weight as it is now. `use` holds whatever else they depend on, such as zero points.
std::shared_ptr<PackedWeights> packings_of(const Tensor& weight, std::string_view use = {});

// `storage` is the address of a StorageImpl.
void forget_weight(const void* storage);
void forget_all_weights();

int64_t packed_weight_bytes();

}  // namespace torch_ext
