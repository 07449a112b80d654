// Keeps packed weights beside the plain tensors that they come from, so that saved models hold only those.
#pragma once

#include <memory>
#include <string>
#include <unordered_set>

#include "bindings/tensors.h"
#include "ops/conv/packed_weights.h"

namespace torch_ext {

// The packings of this weight as it is now. `use` holds whatever else they depend on, such as zero points.
std::shared_ptr<PackedWeights> packings_of(const Tensor& weight, std::string_view use = {});

using Storages = std::unordered_set<const void*>;  // the addresses of StorageImpls

// Drops the packings of these, and of all weights that have died.
void forget_weights(const Storages& storages);
void forget_all_weights();

int64_t packed_weight_bytes();

}  // namespace torch_ext
