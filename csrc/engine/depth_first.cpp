// Chooses the chains of stages that run depth first, and cuts each into tasks and steps. Costs are in bytes moved to
// or from L3.
#include "engine/depth_first.h"

#include <cmath>
#include <numeric>

#include "engine/chain_layer.h"
#include "engine/schedule.h"

namespace torch_ext::engine {
namespace {

constexpr double kCachedShare = 0.5;    // of L2; a thread's part of a smaller value stays there anyway
constexpr double kWindowsShare = 0.75;  // of L2, for the windows and the weights
constexpr double kWeightsShare = 0.5;
constexpr double kFlopsPerByte = 8;   // with 256-bit multipliers
constexpr double kStartBytes = 8000;  // what starting a layer on some rows costs
constexpr double kSlide = 0.7;        // and moving a byte within L2
constexpr double kImbalance = 0.03;   // the time lost with one task for each thread, which nobody can help with
constexpr int64_t kMostStages = 16;
constexpr int64_t kMostTasksEach = 8;
constexpr int64_t kForcedTasks = 3;

bool leaves_cache(const Context& context, const Plan::Temporary& temporary) {
  return temporary.bytes / context.threads.count > share_of_l2(kCachedShare);
}

// A chain's rows are dealt out in units: the tiles of the stage that has the fewest.
struct Cut {
  int64_t tasks = 1;
  int64_t step = 1;  // units
  double gain = 0;
};

class Candidate {
 public:
  Candidate(const Context& context, StageChain chain) : context_(context), chain_(std::move(chain)) {
    for (const RowGeometry& rows : chain_.rows) {
      units_ = smaller(units_, rows.tiles());
      weight_bytes_ += rows.weight_bytes;
    }
  }

  Cut best_cut(const Plan& plan) const {
    if (context_.chaining == Chaining::always)
      return {smaller(kForcedTasks, units_), 1, std::pow(std::ssize(chain_.stages), 2)};
    std::vector<double> times;
    double saved = 0;
    for (size_t index = 0; index < chain_.stages.size(); ++index) {
      const Stage& stage = chain_.stages[index];
      times.push_back(time_of(stage.flops, std::max(stage.bytes - bytes_kept(plan, index), 0.0)));
      saved += time_of(stage.flops, stage.bytes) - times.back();
    }
    if (saved == 0 || footprint(1) > share_of_l2(1)) return {};
    int64_t step = 1;
    while (2 * step <= units_ && footprint(2 * step) <= share_of_l2(kWindowsShare)) step *= 2;
    saved -= cost_of_step(step) * static_cast<double>(ceil_div(units_, step));
    const int64_t threads = context_.threads.count;
    Cut best;
    for (int64_t each = 1; each <= kMostTasksEach && each * threads <= units_ && saved > 0; each *= 2) {
      const double gain = saved - cost_of_sharing(each * threads, times);
      if (gain > best.gain) best = {each * threads, step, gain};
    }
    return best;
  }

  Stage fuse(const Cut& cut) const {
    std::vector<std::vector<ChainStep>> tasks(cut.tasks);
    for (int64_t task = 0; task < cut.tasks; ++task)
      tasks[task] = steps_of(even_part(units_, cut.tasks, task), cut.step);
    return fuse_stages(chain_, std::move(tasks));
  }

 private:
  std::vector<ChainStep> steps_of(Range units, int64_t step) const {
    const RowGeometry& last = chain_.rows.back();
    const auto first_row = [&](int64_t unit) { return last.first_row_of(even_part(last.tiles(), units_, unit).begin); };
    std::vector<int64_t> ends;
    for (int64_t unit = units.begin; unit < units.end; unit += step)
      ends.push_back(first_row(smaller(unit + step, units.end)));
    return chain_steps(chain_, first_row(units.begin), ends);
  }

  // Of a core's cache. The first step of an image has no rows from earlier steps.
  int64_t footprint(int64_t step) const {
    const std::vector<int64_t> sizes = window_sizes(steps_of({0, smaller(units_, 3 * step)}, step));
    return std::reduce(sizes.begin(), sizes.end(), weight_bytes_);
  }

  // Prefetching hides the memory's time behind that of the arithmetic, the better the more of that there is.
  double time_of(double flops, double bytes) const {
    return std::hypot(flops / (context_.multiplies_wide() ? 2 * kFlopsPerByte : kFlopsPerByte), bytes);
  }

  // What a stage reads and writes in windows, and would otherwise not find in L2.
  double bytes_kept(const Plan& plan, size_t index) const {
    const Stage& stage = chain_.stages[index];
    double kept = 0;
    const auto count = [&](int64_t buffer) {
      if (chain_.window_of(buffer) == kNone) return;
      const Plan::Temporary& temporary = plan.temporaries[buffer - plan.first_temporary()];
      if (leaves_cache(context_, temporary)) kept += static_cast<double>(temporary.bytes);
    };
    stage.each_read(count);
    count(stage.output.buffer);
    return kept;
  }

  // Each layer starts anew, and the rows that the next step needs move to the top of their window.
  double cost_of_step(int64_t step) const {
    const std::vector<ChainStep> steps = steps_of({0, smaller(units_, 2 * step)}, step);
    double cost = kStartBytes * static_cast<double>(chain_.stages.size());
    for (size_t window = 0; window < chain_.buffers.size() && steps.size() > 1; ++window)
      cost += kSlide * static_cast<double>(larger(steps[0].windows[window].end - steps[1].windows[window].begin, 0));
    return cost;
  }

  // Neighbouring tasks both make the rows at their border, and the last task to end keeps the other threads waiting.
  double cost_of_sharing(int64_t tasks, std::span<const double> times) const {
    std::vector<int64_t> rows(chain_.stages.size());
    for (int64_t task = 0; task < tasks; ++task) {
      const ChainStep whole = steps_of(even_part(units_, tasks, task), units_)[0];
      for (size_t i = 0; i < rows.size(); ++i) rows[i] += whole.rows[i].size();
    }
    const int64_t threads = context_.threads.count;
    const double waiting =
        threads == 1 ? 0
                     : kImbalance * static_cast<double>(threads) / static_cast<double>(tasks) +
                           static_cast<double>(round_up(units_, tasks) - units_) / static_cast<double>(units_);
    double cost = 0;
    for (size_t i = 0; i < rows.size(); ++i) {
      const double repeated = static_cast<double>(rows[i]) / static_cast<double>(chain_.rows[i].output_rows()) - 1;
      cost += (repeated + waiting) * times[i];
    }
    return cost;
  }

  const Context& context_;
  const StageChain chain_;
  int64_t units_ = INT64_MAX;
  int64_t weight_bytes_ = 0;
};

class ChainFinder {
 public:
  ChainFinder(const Context& context, Plan& plan) : context_(context), plan_(plan), lives_(lifetimes(plan)) {
    for (const Stage& stage : plan.stages) rows_.push_back(stage.layer->row_geometry());
  }

  // best[i] is the best way to run the first i stages, and names the last chain of it.
  void fuse() {
    struct Choice {
      int64_t begin;
      Cut cut;
      double gain;
    };
    std::vector<Choice> best{{0, {}, 0}};
    for (int64_t end = 1; end <= std::ssize(plan_.stages); ++end) {
      best.push_back({end - 1, {}, best.back().gain});
      for (int64_t begin = end - 2; begin >= 0 && may_run_together({begin, end}); --begin) {
        const std::optional<Candidate> chain = candidate({begin, end});
        const Cut cut = chain ? chain->best_cut(plan_) : Cut{};
        if (best[begin].gain + cut.gain > best[end].gain) best[end] = {begin, cut, best[begin].gain + cut.gain};
      }
    }
    std::vector<Stage> stages;
    for (int64_t end = std::ssize(plan_.stages); end > 0; end = best[end].begin) {
      const Range own{best[end].begin, end};
      stages.push_back(own.size() == 1 ? std::move(plan_.stages[own.begin])
                                       : candidate(own).value().fuse(best[end].cut));
    }
    std::ranges::reverse(stages);
    plan_.stages = std::move(stages);
  }

 private:
  bool may_run_together(Range stages) const {
    int64_t weight_bytes = 0;
    for (int64_t index = stages.begin; index < stages.end; ++index) {
      if (!rows_[index].exists()) return false;
      weight_bytes += rows_[index].weight_bytes;
    }
    return stages.size() <= kMostStages && weight_bytes <= share_of_l2(kWeightsShare);
  }

  // None unless each value between the stages is used by them alone, and by rows. Two tasks would both write the rows
  // of any other at their border.
  std::optional<Candidate> candidate(Range stages) const {
    StageChain chain{std::span(plan_.stages).subspan(stages.begin, stages.size()),
                     std::span(rows_).subspan(stages.begin, stages.size()),
                     {}};
    for (const Stage& stage : chain.stages.first(stages.size() - 1)) {
      const int64_t buffer = stage.output.buffer;
      if (buffer < plan_.first_temporary() || lives_[buffer].begin < stages.begin || lives_[buffer].end > stages.end)
        return std::nullopt;
      if (chain.window_of(buffer) == kNone) chain.buffers.push_back(buffer);
    }
    if (chain.window_of(chain.stages.back().output.buffer) != kNone) return std::nullopt;
    // Rows that add up to the whole buffer cannot overlap, and so each lies in its own part of it.
    bool by_rows = true;
    const auto check = [&](const Address& address, int64_t bytes) {
      by_rows &= chain.window_of(address.buffer) == kNone ||
                 plan_.temporaries[address.buffer - plan_.first_temporary()].bytes == bytes;
    };
    for (int64_t index = 0; index < stages.size(); ++index) {
      const Stage& stage = chain.stages[index];
      const RowGeometry& rows = chain.rows[index];
      check(stage.output, rows.output_rows() * rows.output_bytes);
      check(stage.gate, 0);
      each_row_operand(stage, rows, [&](const Address& operand, int64_t row_bytes, bool like_output) {
        check(operand, (like_output ? rows.output_rows() : rows.input_rows()) * row_bytes);
      });
    }
    if (!by_rows) return std::nullopt;
    return Candidate(context_, std::move(chain));
  }

  const Context& context_;
  Plan& plan_;
  const std::vector<Range> lives_;
  std::vector<RowGeometry> rows_;  // of each stage
};

}  // namespace

void fuse_depth_first(const Context& context, Plan& plan) {
  const auto is_large = [&](const Plan::Temporary& each) { return leaves_cache(context, each); };
  if (context.chaining == Chaining::never) return;
  if (context.chaining == Chaining::always || std::ranges::any_of(plan.temporaries, is_large))
    ChainFinder(context, plan).fuse();
}

}  // namespace torch_ext::engine
