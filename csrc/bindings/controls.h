// The operator library's settings and introspection, exported for the Python module.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace torch_ext::controls {

std::string target();
std::vector<std::string> targets();
void set_strict(bool on);
bool is_strict();

void clear_cache();
// A storage is the address of its StorageImpl.
void forget_weights(const std::vector<uintptr_t>& storages);
void recognize_slices_like(uintptr_t storage);
std::vector<uintptr_t> storages_with_other_holders();
int64_t bytes_read_for_other_holders();
// A handle stands for the text in `run_program._by_handle`, until it is released.
int64_t register_program(const std::string& text);
void release_program(int64_t handle);
void start_appending();
void finish_appending();
void release_threads();
int64_t packed_bytes();
int64_t recycled_bytes();
int64_t arena_bytes();

// Times the stages that the calling thread runs in between.
struct TimedStage {
  std::string name, kind, algorithm;
  std::vector<int64_t> from, to;
  double seconds, flops, bytes;
  int64_t tasks, threads, waits_for;
};
// With `alone`, the calling thread does the tasks of all threads, so that plans for many cores can be timed on few.
void start_timing(bool alone);
std::vector<TimedStage> stop_timing();

// Lists the operators of PyTorch's, other than views, that the calling thread runs while logging is on.
struct LoggedOperator {
  LoggedOperator(std::string called, std::vector<int64_t> sizes) : name(std::move(called)), result(std::move(sizes)) {}
  std::string name;
  std::vector<int64_t> result;
  std::vector<std::vector<int64_t>> inputs;
};
bool set_logging(bool on);  // returns the earlier setting
std::vector<LoggedOperator> take_logged_operators();

// For tests and benchmarks.
void force_target(const std::string& name);
void force_algorithm(const std::string& name);
void force_chaining(const std::string& name);
void guard_outputs(const std::string& side);
std::vector<std::string> algorithms();
std::string latest_algorithm();
int64_t results_made();  // by our operators, for this thread
int64_t plans_made();    // likewise
int64_t sparse_products();
int64_t paired_products();
int64_t threads_that_run();
double run_peak_loop(bool float64, int64_t iterations);  // on every thread; returns the multiply-adds done

}  // namespace torch_ext::controls
#pragma GCC visibility pop
