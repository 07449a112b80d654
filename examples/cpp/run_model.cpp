// Runs a saved TorchScript model on an image of ones, with no Python, and prints its output.
#include <ATen/ops/ones.h>
#include <c10/core/InferenceMode.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: run_model <libtorch_ext.so> <model.pt> <image size>\n";
    return 2;
  }
  // Loading the library registers its operators.
  if (dlopen(argv[1], RTLD_NOW) == nullptr) {
    std::cerr << dlerror() << '\n';
    return 1;
  }
  torch::jit::Module model = torch::jit::load(argv[2]);
  const c10::InferenceMode inference;
  const int64_t size = std::stoll(argv[3]);
  const at::Tensor output = model.forward({at::ones({1, 3, size, size})}).toTensor().flatten();
  for (int64_t i = 0; i < output.numel(); ++i) std::cout << output[i].item<float>() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
