// Checks the engine without PyTorch, on real threads, for the sanitizers: a plan gives the same bits on any team of
// threads and from any number of callers, a failure ends the call, and no damaged program reads or writes astray.
#include <cstdio>
#include <cstdlib>
#include <future>
#include <map>
#include <random>

#include "engine/run.h"
#include "ops/settings.h"
#include "ops/targets.h"

namespace torch_ext::engine {
namespace {

std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)

// An inverted residual block, a gate, two branches that are joined, a shuffle, a head, and the operators that have no
// filter. It is of format version 2, and so tests that translation too.
constexpr std::string_view kLayers = R"(torch_ext program 2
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

// The operators between layers.
constexpr std::string_view kGlue = R"(torch_ext program 3
input
constant
constant
constant
constant
constant
constant
constant
conv inputs=%0 weight=%1 stride=1,1 padding=1,1,1,1
reshape inputs=%8 axis=2 count=2 shape=-1
permute inputs=%9 order=0,2,1
arange start=0 end=%10.1 step=2
elementwise expression=%11,negate dtype=int64
gather inputs=%10 indices=%12 axis=1 out_of_range=wraps
reduce inputs=%13 axis=2 function=max indices=1
reduce inputs=%10 axis=1 function=mean
elementwise expression=%10,%16,subtract,%10,0.0,less,%10,exp,1.5,where,multiply dtype=float32
concat inputs=%17,%13,%17 axis=1
slice inputs=%18 axis=1 start=1 end=-1 step=2
elementwise expression=%19 dtype=bfloat16
select inputs=%7 axis=0 index=3
select inputs=%21 axis=0 index=-2
pad inputs=%19,%22 padding=30,34,-1,2
linear inputs=%23 weight=%7
expand inputs=%16 shape=-1,5,-1
permute inputs=%25 order=0,2,1
matmul inputs=%10,%26
reduce inputs=%27 axis=1 function=cumsum
output inputs=%14
output inputs=%15
output inputs=%20
output inputs=%24 order=0,2,1
output inputs=%28)";

void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("the engine fails: %s\n", what);
  std::exit(1);
}

// An image lies channels-last.
struct Floats {
  explicit Floats(const Dims& sizes) : values(product_of(sizes)) {
    for (float& value : values) value = std::uniform_real_distribution<float>(-0.3F, 0.3F)(generator);
    const Dims order = sizes.size() == 4 ? order_with_last(4, 1) : contiguous_order(sizes.size());
    tensor = {Dtype::float32, sizes, strides_for(sizes, order), {}};
  }

  Tensor tensor;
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
    for (const Dims& sizes : std::initializer_list<Dims>{
             {16, 3, 3, 3}, {48, 16, 1, 1}, {48}, {48, 1, 3, 3}, {16, 48, 1, 1}, {16, 16, 3, 3}, {10, 80}}) {
      tensors_.push_back(weights_.emplace_back(sizes).tensor);
      data_.push_back(weights_.back().values.data());
    }
  }

  Plan plan(const Program& program, const Floats& input, const Threads& threads) {
    const auto packings = [this](int64_t index, const std::string& use) {
      return packings_.try_emplace({index, use}, std::make_shared<PackedWeights>()).first->second;
    };
    return make_plan(current_context(threads), program, {{input.tensor}}, {tensors_, data_, packings});
  }

 private:
  std::vector<Floats> weights_;
  std::vector<Tensor> tensors_;
  std::vector<const void*> data_;
  std::map<std::pair<int64_t, std::string>, std::shared_ptr<PackedWeights>> packings_;
};

using Results = std::vector<std::vector<std::byte>>;

Results results(const Plan& plan, Floats& input, const Threads& threads, bool in_arena) {
  Results outputs;
  std::vector<void*> tensors{input.values.data()};
  for (const Tensor& output : plan.outputs) tensors.push_back(outputs.emplace_back(output.bytes()).data());
  run_plan(threads, plan, tensors, {nullptr, in_arena ? nullptr : make_buffer});
  return outputs;
}

struct Failing final : Layer {
  void run(int64_t, const Buffers&) const override { throw std::bad_alloc(); }
};

void check_threads(Network& network, std::string_view text, const Dims& sizes) {
  const Program program = read_program(text, {4});
  Floats input(sizes);
  const Threads alone{1, on_one_thread};
  const Threads team{3, on_real_threads};
  const auto expected = results(network.plan(program, input, alone), input, alone, false);
  force_chaining("always");
  expect(results(network.plan(program, input, team), input, team, false) == expected, "chains of layers");
  force_chaining("");
  Plan plan = network.plan(program, input, team);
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
bool check_damage(Network& network, std::string_view whole) {
  constexpr std::string_view kLetters = "0123456789012345678901234567890123456789,= \n-";
  std::string text(whole);
  size_t at = generator() % text.size();
  if (generator() % 4 != 0) at = std::min(text.find_first_of("0123456789", at), text.size() - 1);
  text.replace(at, generator() % 8 == 0 ? generator() % 40 : 1, 1, kLetters[generator() % kLetters.size()]);
  Floats input({1, 3, 3, 4});
  const Threads alone{1, on_one_thread};
  try {
    const Program program = read_program(text, {4});
    results(network.plan(program, input, alone), input, alone, false);
    return true;
  } catch (const std::logic_error&) {  // an invalid argument, or an index out of range
    return false;
  }
}

}  // namespace
}  // namespace torch_ext::engine

int main() {  // NOLINT(bugprone-exception-escape)
  using namespace torch_ext;
  engine::Network network;
  for (const std::string& target : supported_targets()) {
    force_target(target);
    for (const int64_t size : {2, 9, 40}) {
      for (const std::string_view text : {engine::kLayers, engine::kGlue})
        engine::check_threads(network, text, {size == 9 ? 2 : 1, 3, size, size / 2 + 1});
    }
  }
  int ran = 0;
  for (int round = 0; round < 1500; ++round)
    ran += engine::check_damage(network, round % 2 == 0 ? engine::kLayers : engine::kGlue) ? 1 : 0;
  std::printf("engine: the same bits on any threads; %d of 1500 damaged programs ran, and the rest were refused\n",
              ran);
  return ran > 0 && ran < 1500 ? 0 : 1;
}
