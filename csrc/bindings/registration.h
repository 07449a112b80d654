// How an operator joins PyTorch's dispatcher.
#pragma once

#include <torch/library.h>

namespace torch_ext {

enum class Autocast : uint8_t { to_float32, untouched };

// Makes backward raise, and sets what autocast does to the arguments.
void register_forward_only(torch::Library& library, const char* name, Autocast autocast);

template <auto Function>
void define_operator(torch::Library& library, const std::string& schema, Autocast autocast = Autocast::to_float32) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(Function)));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(Function)));
  register_forward_only(library, name.c_str(), autocast);
}

}  // namespace torch_ext
