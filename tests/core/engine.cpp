// Checks the engine without PyTorch, on real threads, for the sanitizers: a plan gives the same bits on any team of
// threads and from any number of callers, a failure ends the call, and no damaged program reads or writes astray.
#include <cstdio>
#include <cstdlib>
#include <future>
#include <map>
#include <random>

#include "engine/layers.h"
#include "engine/run.h"
#include "ops/settings.h"
#include "ops/targets.h"

namespace torch_ext::engine {
namespace {

std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)

// An inverted residual block, a gate, two branches that are joined, a shuffle, a head, and the steps that have no
// filter.
constexpr std::string_view kProgram = R"(torch_ext program 2
input
conv inputs=0 weight=0 stride=1,1 padding=1,1,1,1 dilation=1,1 groups=1 activation=relu,0,0
conv inputs=1 weight=1 bias=2 stride=1,1 padding=0,0,0,0 dilation=1,1 groups=1 activation=clamp,0,6
conv inputs=2 weight=3 stride=1,1 padding=1,1,1,1 dilation=1,1 groups=48
conv inputs=3 weight=4 residual=1 stride=1,1 padding=0,0,0,0 dilation=1,1 groups=1
mean inputs=4
pass inputs=5 activation=sigmoid,0,0
pass inputs=4 gate=6
conv inputs=7 weight=1 stride=1,1 padding=0,0,0,0 dilation=1,1 groups=1
max_pool inputs=4 kernel=3,3 stride=1,1 padding=1,1,1,1 dilation=1,1 ceil_mode=0
conv inputs=4 weight=5 stride=1,1 padding=1,1,1,1 dilation=1,1 groups=1
pass inputs=8,9,10
slice inputs=11 channels=0,40
slice inputs=11 channels=40,80
interleave inputs=12,13
avg_pool inputs=14 kernel=2,2 stride=2,2 padding=0,0,0,0 ceil_mode=1 count_padding=1
mean inputs=15
flatten inputs=16
linear inputs=17 weight=6
transposed_conv inputs=10 weight=5 stride=2,2 padding=0,0,0,0 extra=0,0
group_norm inputs=8 groups=4 epsilon=0.01 scale=2 activation=tanh,0,0
layer_norm inputs=20 epsilon=0.01 shift=2 residual=8
resize inputs=21 factor=1.5,2 linear=1 align_corners=0
pixel_shuffle inputs=22 size=2
softmax inputs=23 axis=2
multiply inputs=4,6 left=mish,0,0
attention inputs=25,4,10 heads=16,16,16 factor=0.5 causal=1 spelt_out=0
output inputs=24 planar=0
output inputs=26 planar=0
output inputs=15 planar=1
output inputs=18 planar=0
output inputs=19 planar=0)";

void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("the engine fails: %s\n", what);
  std::exit(1);
}

struct Tensor {
  explicit Tensor(const std::vector<int64_t>& sizes)
      : info{{Dtype::float32, sizes}, {}}, values(elements_of(info.shape)) {
    for (float& value : values) value = std::uniform_real_distribution<float>(-0.3F, 0.3F)(generator);
    info.layout =
        sizes.size() == 2 ? Layout{{sizes[1]}} : Layout{dense_strides(extents_of(info.shape), info.shape.channels())};
    info.data = values.data();
  }

  TensorInfo info;
  std::vector<float> values;
};

void on_real_threads(int64_t parts, Threads::Body body, const void* state) {
  std::vector<std::future<void>> others;
  others.reserve(parts);
  for (int64_t part = 0; part < parts; ++part) others.push_back(std::async(std::launch::async, body, state, part));
  for (auto& other : others) other.get();
}

// As a pool does that hands out fewer threads than were asked for.
void on_one_thread(int64_t parts, Threads::Body body, const void* state) {
  for (int64_t part = 0; part < parts; ++part) body(state, part);
}

class Network {
 public:
  Network() {
    for (const std::vector<int64_t>& sizes : std::initializer_list<std::vector<int64_t>>{
             {16, 3, 3, 3}, {48, 16, 1, 1}, {48}, {48, 1, 3, 3}, {16, 48, 1, 1}, {16, 16, 3, 3}, {10, 80}}) {
      weights_.tensors.push_back(tensors_.emplace_back(sizes).info);
    }
    weights_.packings = [this](int64_t index, const std::string& use) {
      return packings_.try_emplace({index, use}, std::make_shared<PackedWeights>()).first->second;
    };
  }

  Plan plan(std::string_view text, const Tensor& input, const Threads& threads) const {
    return make_plan(current_context(threads), read_program(text), {input.info}, weights_);
  }

 private:
  std::vector<Tensor> tensors_;
  std::map<std::pair<int64_t, std::string>, std::shared_ptr<PackedWeights>> packings_;
  Weights weights_;
};

std::vector<std::vector<float>> results(const Plan& plan, Tensor& input, const Threads& threads, bool in_arena) {
  std::vector<std::vector<float>> outputs;
  std::vector<void*> tensors{input.values.data()};
  for (const Output& output : plan.outputs) tensors.push_back(outputs.emplace_back(elements_of(output.shape)).data());
  run_plan(threads, plan, tensors, {nullptr, in_arena ? nullptr : make_buffer});
  return outputs;
}

struct Failing final : Layer {
  void run(int64_t, const Buffers&) const override { throw std::bad_alloc(); }
};

void check_threads(const Network& network, const std::vector<int64_t>& sizes) {
  Tensor input(sizes);
  const Threads alone{1, on_one_thread};
  const Threads team{3, on_real_threads};
  const auto expected = results(network.plan(kProgram, input, alone), input, alone, false);
  Plan plan = network.plan(kProgram, input, team);
  expect(results(plan, input, {3, on_one_thread}, true) == expected, "fewer threads than asked for");
  auto other_caller = std::async(std::launch::async, [&] { return results(plan, input, team, true); });
  expect(results(plan, input, team, true) == expected && other_caller.get() == expected, "two callers");

  plan.stages[plan.stages.size() / 2].layer = std::make_unique<Failing>();
  bool failed = false;
  try {
    results(plan, input, team, true);
  } catch (const std::bad_alloc&) {
    failed = true;
  }
  expect(failed, "an error in one thread");
}

// Returns whether the program still ran.
bool check_damage(const Network& network) {
  constexpr std::string_view kLetters = "0123456789012345678901234567890123456789,= \n-";
  std::string text(kProgram);
  size_t at = generator() % text.size();
  if (generator() % 4 != 0) at = std::min(text.find_first_of("0123456789", at), text.size() - 1);
  text.replace(at, generator() % 8 == 0 ? generator() % 40 : 1, 1, kLetters[generator() % kLetters.size()]);
  Tensor input({1, 3, 3, 4});
  const Threads alone{1, on_one_thread};
  try {
    results(network.plan(text, input, alone), input, alone, false);
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

}  // namespace
}  // namespace torch_ext::engine

int main() {  // NOLINT(bugprone-exception-escape)
  using namespace torch_ext;
  const engine::Network network;
  for (const std::string& target : supported_targets()) {
    force_target(target);
    for (const int64_t size : {2, 9, 40}) engine::check_threads(network, {size == 9 ? 2 : 1, 3, size, size / 2 + 1});
  }
  int ran = 0;
  for (int round = 0; round < 1500; ++round) ran += engine::check_damage(network) ? 1 : 0;
  std::printf("engine: the same bits on any threads; %d of 1500 damaged programs ran, and the rest were refused\n",
              ran);
  return ran > 0 && ran < 1500 ? 0 : 1;
}
