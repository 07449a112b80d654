#include "bindings/controls.h"

#include <atomic>
#include <bit>
#include <set>
#include <thread>

#include "bindings/appending.h"
#include "bindings/fingerprint.h"
#include "bindings/guarded_allocator.h"
#include "bindings/operator_log.h"
#include "bindings/plan_cache.h"
#include "bindings/profiler.h"
#include "bindings/threads.h"
#include "bindings/weight_cache.h"
#include "bindings/write_barrier.h"
#include "engine/arena.h"
#include "ops/conv/plan.h"
#include "ops/conv/sparsity.h"
#include "ops/pairing/pairing.h"
#include "ops/settings.h"
#include "ops/targets.h"

// Of the runtime that PyTorch has loaded, as in threads.cpp.
extern "C" int omp_pause_resource_all(int kind);

namespace torch_ext::controls {

std::string target() { return aten_context().target->name; }
std::vector<std::string> targets() { return supported_targets(); }
void set_strict(bool on) { torch_ext::set_strict(on); }
bool is_strict() { return aten_context().strict; }

void clear_cache() {
  forget_all_plans();
  forget_all_weights();
  forget_checksums();
  engine::release_arena();
  const Threads threads = aten_context().threads;
  threads.split(threads.count, [](Range) { release_idle_memory(); });
}

void forget_weights(const std::vector<uintptr_t>& storages) {
  Storages addresses;
  for (const uintptr_t storage : storages) addresses.insert(std::bit_cast<const void*>(storage));
  forget_plans(addresses);
  torch_ext::forget_weights(addresses);
}

void recognize_slices_like(uintptr_t storage) {
  write_barrier::recognize_slices_like(*std::bit_cast<const c10::StorageImpl*>(storage));
}

std::vector<uintptr_t> storages_with_other_holders() { return torch_ext::storages_with_other_holders(); }
int64_t bytes_read_for_other_holders() { return torch_ext::bytes_read_for_other_holders(); }

int64_t register_program(const std::string& text) { return torch_ext::register_program(text); }
void release_program(int64_t handle) { torch_ext::release_program(handle); }

void start_appending() { torch_ext::start_appending(); }
void finish_appending() { torch_ext::finish_appending(); }

void release_threads() {
  constexpr int kSoftPause = 1;  // it keeps the settings
  omp_pause_resource_all(kSoftPause);
}

int64_t packed_bytes() { return packed_weight_bytes(); }
int64_t recycled_bytes() { return static_cast<int64_t>(torch_ext::recycled_bytes()); }

int64_t arena_bytes() { return engine::arena_bytes(); }

bool set_logging(bool on) { return torch_ext::set_logging(on); }
std::vector<LoggedOperator> take_logged_operators() { return torch_ext::take_logged_operators(); }

void start_timing(bool alone) { torch_ext::start_timing(alone); }
std::vector<TimedStage> stop_timing() { return torch_ext::stop_timing(); }

void force_target(const std::string& name) { torch_ext::force_target(name); }
void force_algorithm(const std::string& name) { torch_ext::force_algorithm(name); }
void force_chaining(const std::string& name) { torch_ext::force_chaining(name); }
void guard_outputs(const std::string& side) { torch_ext::guard_outputs(side); }
std::string latest_algorithm() { return torch_ext::latest_algorithm(); }

int64_t results_made() { return torch_ext::results_made; }
int64_t plans_made() { return torch_ext::plans_made; }
int64_t paired_products() { return torch_ext::paired_products; }
int64_t sparse_products() { return torch_ext::sparse_products; }

std::vector<std::string> algorithms() {
  const auto names = algorithm_names();
  return {names.begin(), names.end()};
}

int64_t threads_that_run() {
  const Threads threads = aten_context().threads;
  std::vector<std::thread::id> ids(threads.count);
  threads.split(threads.count, [&](Range part) { ids[part.begin] = std::this_thread::get_id(); });
  return static_cast<int64_t>(std::set(ids.begin(), ids.end()).size());
}

double run_peak_loop(bool float64, int64_t iterations) {
  const Context context = aten_context();
  const auto loop = float64 ? context.floats<double>().peak_loop : context.floats<float>().peak_loop;
  std::atomic<double> total = 0;
  context.threads.split(context.threads.count, [&](Range) { total += loop(iterations); });
  return total;
}

}  // namespace torch_ext::controls
