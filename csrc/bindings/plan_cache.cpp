#include "bindings/plan_cache.h"

#include <list>
#include <map>
#include <unordered_map>

#include "bindings/fingerprint.h"
#include "bindings/weak_storage.h"
#include "engine/resizable_plan.h"

namespace torch_ext {
namespace {

constexpr size_t kPlansPerProgram = 16;  // a plan takes about 1 kB for each layer, and little time to make again
constexpr size_t kMostPrograms = 4096;   // those without weights have nothing to die with
constexpr int64_t kSweepPeriod = 512;    // calls between searches for dead weights; a miss searches at once

constexpr std::pair<at::ScalarType, Dtype> kScalarTypes[] = {
    {at::kFloat, Dtype::float32}, {at::kBFloat16, Dtype::bfloat16}, {at::kHalf, Dtype::float16},
    {at::kLong, Dtype::int64},    {at::kInt, Dtype::int32},         {at::kChar, Dtype::int8},
    {at::kByte, Dtype::uint8},    {at::kBool, Dtype::boolean}};

// All that a plan depends on, beside its program and weights.
using PlanKey = std::vector<int64_t>;

engine::Tensor described(const Tensor& tensor) {
  return {dtype_of(tensor), dims_of(tensor.sizes()), dims_of(tensor.strides()), {}};
}

// A program that has been read, with one set of weights: all that is done once, whatever the sizes of the inputs.
class BoundProgram {
 public:
  BoundProgram(std::string_view text, const engine::Numbers& input_ranks, at::TensorList weights)
      : program_(engine::read_program(text, input_ranks)) {
    for (const Tensor& weight : weights) {
      const bool has_gaps = weight.dim() == 1 && !weight.is_contiguous();
      const Tensor& dense = has_gaps ? dense_vectors_.emplace_back(weight.contiguous()) : weight;
      tensors_.push_back(described(dense));
      data_.push_back(dense.const_data_ptr());
    }
  }

  const engine::Program& program() const { return program_; }

  // They can be used for as long as `weights` can.
  engine::Constants constants(at::TensorList weights) {
    return {tensors_, data_,
            [this, weights](int64_t index, const std::string& use) { return find_packings(weights, index, use); }};
  }

 private:
  std::shared_ptr<PackedWeights> find_packings(at::TensorList weights, int64_t index, const std::string& use) {
    std::unique_lock lock(fork_safe_mutex<BoundProgram>());
    if (const auto found = packings_.find({index, use}); found != packings_.end()) return found->second;
    lock.unlock();
    auto packings = packings_of(weights[index], use);
    lock.lock();
    return packings_[{index, use}] = std::move(packings);
  }

  const engine::Program program_;
  std::vector<Tensor> dense_vectors_;
  std::vector<engine::Tensor> tensors_;
  std::vector<const void*> data_;
  std::map<std::pair<int64_t, std::string>, std::shared_ptr<PackedWeights>> packings_;
};

// A decoder's plan. One call at a time holds it.
struct Step {
  std::shared_ptr<BoundProgram> program;
  PlanKey settings;
  std::optional<engine::ResizablePlan> plan;
  std::atomic<bool> is_held = true;
};

}  // namespace

struct CachedProgram::Entry {
  std::shared_ptr<const ProgramText> text;
  engine::Numbers input_ranks;
  uint64_t contents = 0;
  std::shared_ptr<BoundProgram> program;
  std::vector<WeakStorage> storages;
  std::list<std::pair<PlanKey, std::shared_ptr<const engine::Plan>>> plans;  // the last one used comes first
  std::vector<std::shared_ptr<Step>> steps = {};
};

namespace {

struct Cache {
  std::unordered_map<uint64_t, std::shared_ptr<CachedProgram::Entry>> entries;
  std::unordered_map<int64_t, std::shared_ptr<const ProgramText>> handles;
  int64_t calls = 0, handles_made = 0;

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

PlanKey key_of(const Context& context) {
  return {std::bit_cast<intptr_t>(context.target), context.threads.count, context.strict ? 1 : 0,
          std::bit_cast<intptr_t>(context.forced_algorithm), static_cast<int64_t>(context.chaining)};
}

PlanKey key_of(const Context& context, at::TensorList inputs, at::IntArrayRef sizes, at::IntArrayRef capacities) {
  PlanKey key = key_of(context);
  key.insert(key.end(), {std::ssize(sizes), std::ssize(capacities)});
  key.reserve(key.size() + 10 * inputs.size() + sizes.size());
  for (const Tensor& input : inputs) {
    key.push_back(static_cast<int64_t>(input.scalar_type()));
    key.insert(key.end(), input.sizes().begin(), input.sizes().end());
    key.insert(key.end(), input.strides().begin(), input.strides().end());
  }
  key.insert(key.end(), sizes.begin(), sizes.end());
  key.insert(key.end(), capacities.begin(), capacities.end());
  return key;
}

engine::Call call_of(at::TensorList inputs, at::IntArrayRef sizes, const engine::Numbers& capacities) {
  engine::Call call{{}, sizes.vec(), capacities};
  call.inputs.reserve(inputs.size());
  std::ranges::transform(inputs, std::back_inserter(call.inputs), described);
  return call;
}

}  // namespace

Dtype dtype_of(const Tensor& tensor) {
  const auto* found =
      std::ranges::find(kScalarTypes, tensor.scalar_type(), [](const auto& pair) { return pair.first; });
  return found != std::end(kScalarTypes) ? found->second : Dtype::other;
}

at::ScalarType scalar_type_of(Dtype dtype) {
  return std::ranges::find(kScalarTypes, dtype, [](const auto& pair) { return pair.second; })->first;
}

int64_t register_program(std::string_view text) {
  const CacheLock<Cache> lock;
  cache().handles[++cache().handles_made] = std::make_shared<ProgramText>(text);
  return cache().handles_made;
}

void release_program(int64_t handle) {
  const CacheLock<Cache> lock;
  cache().handles.erase(handle);
}

std::shared_ptr<const ProgramText> program_of(int64_t handle) {
  const CacheLock<Cache> lock;
  const auto found = cache().handles.find(handle);
  TORCH_CHECK(found != cache().handles.end(), "run_program: no program has the handle ", handle);
  return found->second;
}

CachedProgram::CachedProgram(const std::shared_ptr<const ProgramText>& text, at::TensorList inputs,
                             at::TensorList weights)
    : weights_(weights) {
  engine::Numbers ranks(inputs.size());
  std::ranges::transform(inputs, ranks.begin(), &Tensor::dim);
  uint64_t identity = text->hash;
  for (const int64_t rank : ranks) identity = identity * 31 + rank;
  for (const Tensor& weight : weights)
    identity = identity * 31 + std::bit_cast<uintptr_t>(weight.storage().unsafeGetStorageImpl());
  const uint64_t contents = fingerprint(weights);

  const CacheLock<Cache> lock;
  if (++cache().calls % kSweepPeriod == 0) cache().sweep();
  const auto found = cache().entries.find(identity);
  entry_ = found != cache().entries.end() ? found->second : nullptr;
  if (entry_ && entry_->contents == contents && entry_->input_ranks == ranks &&
      (entry_->text == text || entry_->text->text == text->text)) {
    entry_->text = text;
    return;
  }
  entry_ = std::make_shared<Entry>(
      Entry{text, ranks, contents, std::make_shared<BoundProgram>(text->text, ranks, weights), {}, {}});
  for (const Tensor& weight : weights) entry_->storages.emplace_back(weight.storage());
  cache().sweep();
  if (cache().entries.size() >= kMostPrograms) cache().entries.clear();
  cache().entries[identity] = entry_;
}

const engine::Program& CachedProgram::program() const { return entry_->program->program(); }

std::shared_ptr<const engine::Plan> CachedProgram::plan(const Context& context, at::TensorList inputs,
                                                        at::IntArrayRef sizes,
                                                        const engine::Numbers& capacities) const {
  if (program().extends_a_cache) return resized_plan(context, call_of(inputs, sizes, capacities));
  PlanKey key = key_of(context, inputs, sizes, capacities);
  auto& plans = entry_->plans;
  CacheLock<Cache> lock;
  if (const auto found = std::ranges::find_if(plans, [&](const auto& each) { return each.first == key; });
      found != plans.end()) {
    plans.splice(plans.begin(), plans, found);
    return found->second;
  }
  lock.unlock();  // packing takes long. Two threads may both make the same plan.
  ++plans_made;
  const auto held = std::make_shared<std::pair<std::shared_ptr<BoundProgram>, engine::Plan>>(
      entry_->program,
      engine::make_plan(context, program(), call_of(inputs, sizes, capacities), entry_->program->constants(weights_)));
  lock.lock();
  plans.emplace_front(std::move(key), std::shared_ptr<const engine::Plan>(held, &held->second));
  if (plans.size() > kPlansPerProgram) plans.pop_back();
  return plans.front().second;
}

std::shared_ptr<const engine::Plan> CachedProgram::resized_plan(const Context& context,
                                                                const engine::Call& call) const {
  CacheLock<Cache> lock;
  auto& steps = entry_->steps;
  const auto free = std::ranges::find_if(steps, [](const auto& each) { return !each->is_held.exchange(true); });
  const auto step = free != steps.end() ? *free : steps.emplace_back(std::make_shared<Step>());
  lock.unlock();
  const std::shared_ptr<Step> held(step.get(), [step](Step*) { step->is_held = false; });
  PlanKey settings = key_of(context);
  const PlanKey earlier = std::exchange(step->settings, {});  // they stay empty if an exception spoils the plan
  const engine::Constants constants = entry_->program->constants(weights_);
  if (!step->plan || earlier != settings || !step->plan->resize(call, constants)) {
    ++plans_made;
    step->program = entry_->program;
    step->plan.emplace(context, program(), call, constants);
  }
  step->settings = std::move(settings);
  return {held, &step->plan->plan()};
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
