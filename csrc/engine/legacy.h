// Saved TorchScript files, exports and pickles hold programs of format version 2.
#pragma once

#include "engine/fields.h"

namespace torch_ext::engine {

// The same program in today's text. Version 2 took a value of four or five dimensions for an image, with its channels
// second, and any other for rows, with their channels last. Throws std::invalid_argument.
std::string from_version_2(const Words& lines, const Numbers& input_ranks);

}  // namespace torch_ext::engine
