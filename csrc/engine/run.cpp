// Each thread walks all the stages. It waits until those that a stage needs are done, and then takes tasks until none
// is left. Since it waits for work and never for a thread, it does not matter how many threads turn up.
#include "engine/run.h"

#include <memory>
#include <thread>

#include "engine/arena.h"

namespace torch_ext::engine {
namespace {

constexpr int64_t kSpins = 20'000;  // about a millisecond; a longer wait is for a thread that has no core

struct alignas(kCacheLine) Progress {
  std::atomic<int64_t> done = 0;  // tasks
};

class Run {
 public:
  Run(const Plan& plan, int64_t threads, std::byte* const* buffers, Observer* observer)
      : stages_(plan.stages),
        threads_(threads),
        buffers_(buffers),
        observer_(observer),
        shares_(std::ssize(stages_) * threads),
        progress_(std::ssize(stages_)) {
    std::uninitialized_value_construct_n(shares_.data(), stages_.size() * threads);
    std::uninitialized_value_construct_n(progress_.data(), stages_.size());
  }

  void work(int64_t thread) {
    const bool observes = observer_ != nullptr && thread == 0;
    int64_t known_done = 0;
    try {
      for (int64_t index = 0; index < std::ssize(stages_); ++index) {
        const Stage& stage = stages_[index];
        if (!wait(known_done, observer_ != nullptr ? index : stage.waits_for)) return;
        if (observes) observer_->begin(stage);
        help_with(index, thread);
        if (observes && wait(known_done, index + 1)) observer_->end(stage);
      }
    } catch (...) {
      failed_ = true;
      throw;
    }
  }

 private:
  // False if a thread has failed.
  bool wait(int64_t& known_done, int64_t stages) const {
    for (int64_t spins = 0; known_done < stages; ++spins) {
      if (progress_[known_done].done.load(std::memory_order_acquire) == stages_[known_done].layer->tasks) {
        ++known_done;
      } else if (failed_.load(std::memory_order_relaxed)) {
        return false;
      } else {
        spins < kSpins ? pause_briefly() : std::this_thread::yield();
      }
    }
    return true;
  }

  void help_with(int64_t index, int64_t thread) {
    const Stage& stage = stages_[index];
    const Layer& layer = *stage.layer;
    const Scratch<const void*> inputs(std::ssize(stage.inputs));
    std::ranges::transform(stage.inputs, inputs.data(), [&](const Address& input) { return at(input); });
    const Buffers buffers{inputs.data(), at(stage.residual), at(stage.gate), at(stage.output)};
    // A thread beyond the layer's own only helps, so a stage too small to split goes to whichever comes first.
    const int64_t parts = smaller(layer.threads, threads_);
    const int64_t done =
        drain(&shares_[index * threads_], parts, thread, layer.tasks, [&](int64_t task) { layer.run(task, buffers); });
    if (done > 0) progress_[index].done.fetch_add(done, std::memory_order_release);
  }

  std::byte* at(const Address& address) const {
    return address.buffer == kNoBuffer ? nullptr : buffers_[address.buffer] + address.offset;
  }

  const std::vector<Stage>& stages_;
  const int64_t threads_;
  std::byte* const* const buffers_;
  Observer* const observer_;
  const Scratch<Share> shares_;
  const Scratch<Progress> progress_;
  std::atomic<bool> failed_ = false;
};

}  // namespace

void run_plan(const Threads& threads, const Plan& plan, std::span<void* const> tensors, const RunOptions& options) {
  const Scratch<std::byte*> buffers(std::ssize(tensors) + std::ssize(plan.temporaries));
  std::byte** next =
      std::ranges::transform(tensors, buffers.data(), [](void* data) { return static_cast<std::byte*>(data); }).out;
  std::vector<Buffer> separate;
  std::byte* const arena = options.allocate != nullptr ? nullptr : arena_of_this_thread(plan.arena_bytes);
  for (const Plan::Temporary& temporary : plan.temporaries) {
    if (temporary.constant != nullptr) {
      *next++ = static_cast<std::byte*>(const_cast<void*>(temporary.constant));
    } else if (options.allocate != nullptr) {
      *next++ = static_cast<std::byte*>(separate.emplace_back(options.allocate(temporary.bytes)).get());
    } else {
      *next++ = arena + temporary.offset;
    }
  }
  const Threads team = threads.at_most(plan.threads);
  Run run(plan, team.count, buffers.data(), options.observer);
  team.split(team.count, [&](Range part) { run.work(part.begin); });
}

}  // namespace torch_ext::engine
