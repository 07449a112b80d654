// Lets a program append to a key-value cache in place, into spare room behind the tensor that it is given.
//
// The result then shares memory with that tensor. Nobody can tell if the older one dies before its caller goes on, so
// programs append only between start_appending and finish_appending, which copies each result whose input still lives.
// Only there, too, does a program overwrite a static cache, since its schema says that it writes to no input.
#pragma once

#include "bindings/tensors.h"
#include "engine/plan.h"

namespace torch_ext {

void start_appending();
void finish_appending();

// The spare room of one call's inputs. While it lives, no other call can take the same.
class SpareRoom {
 public:
  SpareRoom(const engine::Program& program, at::TensorList inputs);

  const engine::Numbers& capacities() const { return capacities_; }  // as make_plan takes them
  Tensor make_output(const char* op, const engine::Plan::Output& output, at::TensorList inputs) const;

 private:
  engine::Numbers capacities_;
  std::vector<c10::Storage> storages_;
};

}  // namespace torch_ext
