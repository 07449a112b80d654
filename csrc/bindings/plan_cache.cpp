#include "bindings/plan_cache.h"

#include <list>
#include <unordered_map>

#include "bindings/fingerprint.h"
#include "bindings/weak_storage.h"
#include "engine/layers.h"

namespace torch_ext {
namespace {

constexpr size_t kPlansPerProgram = 16;  // a plan takes about 1 kB for each layer, and little time to make again
constexpr size_t kMostPrograms = 4096;   // those without weights have nothing to die with
constexpr int64_t kSweepPeriod = 512;    // calls between searches for dead weights; a miss searches at once

// All that a plan depends on, beside its program and weights.
using PlanKey = c10::SmallVector<int64_t, 32>;

// A program with one set of weights.
struct Entry {
  std::string text;
  engine::Program program;
  std::vector<WeakStorage> storages;
  uint64_t contents = 0;
  std::list<std::pair<PlanKey, std::shared_ptr<const engine::Plan>>> plans;  // the last one used comes first
};

struct Cache {
  std::unordered_map<uint64_t, std::shared_ptr<Entry>> entries;
  int64_t calls = 0;

  template <class Test>
  void drop_if_any_storage(Test test) {
    std::erase_if(entries, [&](const auto& entry) { return std::ranges::any_of(entry.second->storages, test); });
  }
  void sweep() {
    drop_if_any_storage([](const auto& storage) { return storage.expired(); });
  }
};

Cache& cache() {
  static auto* const instance = new Cache;  // operators can run during static destruction
  return *instance;
}

uint64_t identity_of(std::string_view program, at::TensorList weights) {
  uint64_t identity = std::hash<std::string_view>{}(program);
  for (const Tensor& weight : weights)
    identity = identity * 31 + std::bit_cast<uintptr_t>(weight.storage().unsafeGetStorageImpl());
  return identity;
}

PlanKey key_of(const Context& context, at::TensorList inputs) {
  PlanKey key{std::bit_cast<intptr_t>(context.target), context.threads.count, context.strict ? 1 : 0,
              std::bit_cast<intptr_t>(context.forced_algorithm)};
  for (const Tensor& input : inputs) {
    key.append({static_cast<int64_t>(input.scalar_type()), input.dim()});
    key.append(input.sizes().begin(), input.sizes().end());
    key.append(input.strides().begin(), input.strides().end());
  }
  return key;
}

engine::TensorInfo info_of(const Tensor& tensor) {
  const engine::Shape<int64_t> shape{dtype_of(tensor), tensor.sizes().vec()};
  if (shape.is_image() || shape.sizes.empty()) return {shape, shape.is_image() ? layout_of(tensor) : Layout{}};
  return {shape, {dense_strides(engine::extents_of(shape), shape.channels())}};
}

std::shared_ptr<const engine::Plan> new_plan(const Context& context, const engine::Program& program,
                                             at::TensorList inputs, at::TensorList weights) {
  struct Held {
    std::vector<Tensor> dense_vectors;
    engine::Plan plan;
  };
  const auto held = std::make_shared<Held>();
  engine::Weights described{{},
                            [&](int64_t index, const std::string& use) { return packings_of(weights[index], use); }};
  for (const Tensor& weight : weights) {
    engine::TensorInfo& info = described.tensors.emplace_back(info_of(weight));
    const bool has_gaps = weight.dim() == 1 && !weight.is_contiguous();
    info.data = (has_gaps ? held->dense_vectors.emplace_back(weight.contiguous()) : weight).const_data_ptr();
    if (weight.dim() == 2) info.layout = {{weight.stride(0)}, weight.stride(1)};
  }
  std::vector<engine::TensorInfo> given(inputs.size());
  std::ranges::transform(inputs, given.begin(), info_of);
  held->plan = engine::make_plan(context, program, given, described);
  return {held, &held->plan};
}

}  // namespace

engine::Dtype dtype_of(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return engine::Dtype::float32;
  if (tensor.scalar_type() == at::kByte) return engine::Dtype::uint8;
  if (tensor.scalar_type() == at::kBool) return engine::Dtype::boolean;
  if (tensor.scalar_type() == at::kInt) return engine::Dtype::int32;
  return tensor.scalar_type() == at::kChar ? engine::Dtype::int8 : engine::Dtype::other;
}

std::vector<Tensor> with_2d_filters(at::TensorList weights) {
  std::vector<Tensor> result;
  for (const Tensor& weight : weights) result.push_back(weight.dim() == 3 ? weight.unsqueeze(2) : weight);
  return result;
}

std::shared_ptr<const engine::Plan> plan_for(const Context& context, std::string_view program, at::TensorList inputs,
                                             at::TensorList weights) {
  const uint64_t identity = identity_of(program, weights);
  const uint64_t contents = fingerprint(weights);
  const PlanKey key = key_of(context, inputs);

  CacheLock<Cache> lock;
  if (++cache().calls % kSweepPeriod == 0) cache().sweep();
  const auto found = cache().entries.find(identity);
  std::shared_ptr<Entry> entry = found != cache().entries.end() ? found->second : nullptr;
  if (entry && entry->contents == contents && entry->text == program) {
    const auto plan = std::ranges::find_if(entry->plans, [&](const auto& each) { return each.first == key; });
    if (plan != entry->plans.end()) {
      entry->plans.splice(entry->plans.begin(), entry->plans, plan);
      return plan->second;
    }
  } else {
    entry = std::make_shared<Entry>(Entry{std::string(program), engine::read_program(program), {}, contents, {}});
    for (const Tensor& weight : weights) entry->storages.emplace_back(weight.storage());
    cache().sweep();
    if (cache().entries.size() >= kMostPrograms) cache().entries.clear();
    cache().entries[identity] = entry;
  }
  lock.unlock();  // packing takes long. Two threads may both make the same plan.
  auto plan = new_plan(context, entry->program, inputs, with_2d_filters(weights));
  lock.lock();
  entry->plans.emplace_front(key, plan);
  if (entry->plans.size() > kPlansPerProgram) entry->plans.pop_back();
  return plan;
}

void forget_plans(const Storages& storages) {
  const CacheLock<Cache> lock;
  cache().drop_if_any_storage([&](const auto& each) { return each.expired() || storages.contains(each.address()); });
}

void forget_all_plans() {
  const CacheLock<Cache> lock;
  cache().entries.clear();
}

}  // namespace torch_ext
