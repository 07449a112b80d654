#include "bindings/profiler.h"

#include <ATen/record_function.h>

#include <chrono>

namespace torch_ext {
namespace {

using Clock = std::chrono::steady_clock;

thread_local std::optional<std::vector<controls::TimedStage>> timed;
thread_local bool is_alone = false;

class StageObserver final : public engine::Observer {
 public:
  void begin(const engine::Stage& stage) override {
    if (record_.emplace(at::RecordScope::FUNCTION).isActive()) {
      record_->before(c10::str("torch_ext::", kind_of(stage), name_of(stage).empty() ? "" : " ", name_of(stage)));
    }
    start_ = Clock::now();
  }

  void end(const engine::Stage& stage) override {
    const std::chrono::duration<double> seconds = Clock::now() - start_;
    record_.reset();
    if (!timed) return;
    const std::string algorithm = std::string(stage.layer->int16 ? "int16 " : "") + stage.layer->algorithm;
    timed->push_back({name_of(stage),
                      kind_of(stage),
                      algorithm,
                      {stage.from.begin(), stage.from.end()},
                      {stage.to.begin(), stage.to.end()},
                      seconds.count(),
                      stage.flops,
                      stage.bytes,
                      stage.layer->tasks,
                      stage.layer->threads,
                      stage.waits_for});
  }

 private:
  static const char* kind_of(const engine::Stage& stage) {
    return stage.operators.empty() ? "copy" : stage.operators.back()->kind;
  }

  static std::string name_of(const engine::Stage& stage) {
    std::string name;
    for (const engine::Operator* each : stage.operators)
      name.append(name.empty() || each->name.empty() ? "" : " + ").append(each->name);
    return name;
  }

  std::optional<at::RecordFunction> record_;
  Clock::time_point start_;
};

}  // namespace

std::unique_ptr<engine::Observer> stage_observer() {
  if (!timed && !at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) return nullptr;
  return std::make_unique<StageObserver>();
}

Threads threads_to_run_on(const Threads& planned) { return timed && is_alone ? planned.at_most(1) : planned; }

void start_timing(bool alone) {
  timed.emplace();
  is_alone = alone;
}

std::vector<controls::TimedStage> stop_timing() {
  return std::exchange(timed, std::nullopt).value_or(std::vector<controls::TimedStage>{});
}

}  // namespace torch_ext
