// Runs a chain's layers step by step. Each is handed the address at which its whole tensor would begin, so it need not
// know that only a window exists.
#include "engine/chain_layer.h"

#include <cstring>
#include <numeric>

#include "base/memory.h"

namespace torch_ext::engine {
namespace {

class ChainLayer final : public Layer {
 public:
  // The stages' buffers are renumbered: first the windows, then the fused stage's inputs, and last its output.
  ChainLayer(std::vector<Stage> stages, int64_t inputs, std::vector<std::vector<ChainStep>> steps)
      : stages_(std::move(stages)), inputs_(inputs), steps_(std::move(steps)) {
    tasks = std::ssize(steps_);
    algorithm = "depth_first";
    for (const Stage& stage : stages_) {
      threads = larger(threads, smaller(tasks, stage.layer->threads));
      int16 |= stage.layer->int16;
    }
  }

  void run(int64_t task, const Buffers& buffers) const override {
    const std::vector<ChainStep>& steps = steps_[task];
    const std::vector<int64_t> sizes = window_sizes(steps);
    const Scratch<std::byte> memory(std::reduce(sizes.begin(), sizes.end()));
    const Scratch<std::byte*> origins(windows() + inputs_ + 1);
    for (int64_t i = 0; i < inputs_; ++i)
      origins[windows() + i] = static_cast<std::byte*>(const_cast<void*>(buffers.inputs[i]));
    origins[windows() + inputs_] = static_cast<std::byte*>(buffers.output);
    for (size_t index = 0; index < steps.size(); ++index) {
      std::byte* start = memory.data();
      for (int64_t window = 0; window < windows(); start += sizes[window++]) {
        const int64_t begin = steps[index].windows[window].begin;
        const int64_t kept = index > 0 ? steps[index - 1].windows[window].end - begin : 0;
        if (kept > 0) std::memmove(start, origins[window] + begin, kept);
        origins[window] = start - begin;
      }
      for (size_t stage = 0; stage < stages_.size(); ++stage) {
        if (steps[index].rows[stage].size() > 0) run_rows_of(stages_[stage], steps[index].rows[stage], origins.data());
      }
    }
  }

 private:
  int64_t windows() const { return std::ssize(steps_[0][0].windows); }

  void run_rows_of(const Stage& stage, Range rows, std::byte* const* origins) const {
    const auto at = [&](const Address& address) {
      return address.buffer == kNoBuffer ? nullptr : origins[address.buffer] + address.offset;
    };
    const Scratch<const void*> inputs(std::ssize(stage.inputs));
    std::ranges::transform(stage.inputs, inputs.data(), at);
    stage.layer->run_rows(rows, {inputs.data(), at(stage.residual), at(stage.gate), at(stage.output),
                                 stage.inputs[0].buffer < windows(), stage.output.buffer < windows()});
  }

  const std::vector<Stage> stages_;
  const int64_t inputs_;
  const std::vector<std::vector<ChainStep>> steps_;  // of each task
};

}  // namespace

Stage fuse_stages(const StageChain& chain, std::vector<std::vector<ChainStep>> tasks) {
  Stage fused{.layer = nullptr,
              .inputs = {},
              .output = chain.stages.back().output,
              .from = chain.stages.front().from,
              .to = chain.stages.back().to};
  const auto renumber = [&](Address& address) {
    if (address.buffer == kNoBuffer) return;
    if (const int64_t window = chain.window_of(address.buffer); window != kNone) {
      address.buffer = window;
    } else {
      fused.inputs.push_back(address);
      address = {std::ssize(chain.buffers) + std::ssize(fused.inputs) - 1};
    }
  };
  std::vector<Stage> stages;
  for (Stage& stage : chain.stages) {
    for (const Operator* node : stage.operators) {
      if (std::ranges::count(fused.operators, node) == 0) fused.operators.push_back(node);
    }
    fused.flops += stage.flops;
    fused.bytes += stage.bytes;
    std::ranges::for_each(stage.inputs, renumber);
    renumber(stage.residual);
    renumber(stage.gate);
    if (&stage != &chain.stages.back()) renumber(stage.output);
    stages.push_back(std::move(stage));
  }
  stages.back().output = {std::ssize(chain.buffers) + std::ssize(fused.inputs)};
  fused.layer = std::make_unique<ChainLayer>(std::move(stages), std::ssize(fused.inputs), std::move(tasks));
  return fused;
}

}  // namespace torch_ext::engine
