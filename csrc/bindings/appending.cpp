#include "bindings/appending.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cstring>

#include "base/fork_safe_mutex.h"
#include "base/memory.h"
#include "bindings/plan_cache.h"

namespace torch_ext {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
thread_local std::optional<std::vector<WeakTensor>> appended;

// In tokens. No other tensor may view the memory, and it must be ours, not that of a file or of another process.
// A sliding window has dropped some tokens at the start of each head.
int64_t capacity_of(const Tensor& cache) {
  const c10::Storage& storage = cache.storage();
  if (cache.dim() != 4 || cache.numel() == 0) return 0;
  if (storage.use_count() != 1 || storage.data_ptr().get_deleter() != recycle_block) return 0;
  const int64_t heads = cache.size(1), depth = cache.size(3);
  const int64_t tokens =
      static_cast<int64_t>(storage.nbytes()) / cache.element_size() / (cache.numel() / cache.size(2));
  const std::array strides{heads * tokens * depth, tokens * depth, depth, int64_t{1}};
  if (!cache.strides().equals(strides) || cache.storage_offset() % depth != 0) return 0;
  return larger(0, tokens - cache.storage_offset() / depth);
}

// A saved tensor takes its whole storage along, which must not hold what the memory held before.
void clear_spare_room(const Tensor& whole, int64_t used_tokens) {
  const int64_t head = whole.stride(1) * whole.element_size();
  const int64_t used = used_tokens * whole.stride(2) * whole.element_size();
  for (int64_t index = 0; index < whole.size(0) * whole.size(1); ++index)
    std::memset(static_cast<std::byte*>(whole.data_ptr()) + index * head + used, 0, head - used);
}

// PyTorch does not know it for a view, and so it keeps no other tensor alive.
Tensor on_storage_of(const Tensor& tensor) {
  Tensor result = at::empty({0}, tensor.options());
  result.unsafeGetTensorImpl()->set_storage_keep_dtype(tensor.storage());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return result;
}

// For the part of a result that a sliding window keeps, which takes that result's place.
Tensor without_base(const Tensor& view) {
  Tensor result = on_storage_of(view);
  if (appended) appended->emplace_back(result.getIntrusivePtr());
  return result;
}

}  // namespace

void start_appending() { appended.emplace(); }

void finish_appending() {
  for (const WeakTensor& each : std::exchange(appended, std::nullopt).value_or(std::vector<WeakTensor>{})) {
    const Tensor result(each.lock());
    if (!result.defined() || result.storage().use_count() == 1) continue;
    const Tensor own = result.clone(at::MemoryFormat::Contiguous);
    result.unsafeGetTensorImpl()->set_storage_keep_dtype(own.storage());
    result.unsafeGetTensorImpl()->set_sizes_and_strides(own.sizes(), own.strides(), 0);
  }
}

SpareRoom::SpareRoom(const engine::Program& program, at::TensorList inputs) {
  if (!appended || std::ssize(inputs) != program.inputs) return;
  capacities_.resize(inputs.size());
  storages_.resize(inputs.size());
  const std::scoped_lock lock(fork_safe_mutex<SpareRoom>());
  for (const engine::Program::Output& output : program.outputs) {
    if (output.overwrites != engine::kNone) capacities_[program.values[output.overwrites].index] = 1;
    if (output.appends_to == engine::kNone) continue;
    const int64_t input = program.values[output.appends_to].index;
    capacities_[input] = capacity_of(inputs[input]);
    storages_[input] = inputs[input].storage();
  }
}

Tensor SpareRoom::make_output(const char* op, const engine::Plan::Output& output, at::TensorList inputs) const {
  const at::IntArrayRef sizes(output.sizes.begin(), output.sizes.end());
  const Tensor& like = inputs[output.shared_input != engine::kNone ? output.shared_input : 0];
  Tensor result;
  if (output.shared_input != engine::kNone) {
    if (!storages_[output.shared_input]) return like;  // it is overwritten
    result = on_storage_of(like);
    appended->emplace_back(result.getIntrusivePtr());  // NOLINT(bugprone-unchecked-optional-access)
  } else {
    std::vector<int64_t> whole = sizes.vec();
    if (output.capacity > 0) whole[2] = output.capacity;
    result = new_output(op, like, c10::fromIntArrayRefKnownNonNegative(whole), scalar_type_of(output.dtype));
    if (output.capacity > 0) clear_spare_room(result, sizes[2]);
  }
  const at::IntArrayRef strides(output.strides.begin(), output.strides.end());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return result;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) { library.def("_without_base(Tensor(a) view) -> Tensor(a)", without_base); }

}  // namespace torch_ext
