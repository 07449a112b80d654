// Checks the torch-free core against plain loops, on every target and algorithm. It runs where PyTorch
// cannot: cross-compiled under qemu, or quickly under sanitizers.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "ops/conv/conv.h"
#include "ops/conv/plan.h"
#include "ops/matmul/matmul.h"
#include "ops/pool/pool.h"
#include "ops/settings.h"
#include "ops/targets.h"

namespace torch_ext {
namespace {

std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)
int64_t checked = 0;

int64_t draw(int64_t low, int64_t high) { return std::uniform_int_distribution<int64_t>(low, high)(generator); }

// Whole numbers, so that one reference serves floats and bytes.
template <class T>
std::vector<T> random_values(int64_t count) {
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<T>(draw(-128, 127));
  return values;
}

template <class T>
void compare(const char* what, const std::vector<T>& actual, const std::vector<double>& expected, double tolerance) {
  double largest = 128 * 128;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= tolerance * largest) continue;
    std::printf("%s is wrong in case %lld\n", what, static_cast<long long>(checked));
    std::exit(1);
  }
  ++checked;
}

// Runs three parts one after another, which cuts the work as three threads would.
Context context() {
  return current_context({3, [](int64_t parts, Threads::Body body, const void* state) {
                            for (int64_t part = 0; part < parts; ++part) body(state, part);
                          }});
}

Window random_window(bool pooling) {
  Window w{.input = draw(5, 18), .taps = draw(0, 1) == 0 ? 3 : draw(1, 5), .stride = draw(0, 2) == 0 ? 2 : 1};
  w.padding = draw(0, pooling ? w.taps / 2 : 3);
  w.output = (w.input + 2 * w.padding - w.taps) / w.stride + 1;
  return w;
}

Layout random_layout(const Extents& extents, int64_t channels) {
  if (draw(0, 1) == 0) return {dense_strides(extents, channels), 1};
  return {dense_strides(extents, 1), volume(extents)};
}

// Calls visit(output pixel, tap, input pixel) wherever a tap lies inside the image.
void each_tap(const Window& down, const Window& across, const auto& visit) {
  for (int64_t pixel = 0; pixel < down.output * across.output; ++pixel) {
    for (int64_t tap = 0; tap < down.taps * across.taps; ++tap) {
      const int64_t y = pixel / across.output * down.stride + tap / across.taps - down.padding;
      const int64_t x = pixel % across.output * across.stride + tap % across.taps - across.padding;
      if (y >= 0 && y < down.input && x >= 0 && x < across.input) visit(pixel, tap, y * across.input + x);
    }
  }
}

template <class Input, class Weight, class Sum>
void check_convolution(bool int16 = false) {
  ConvShape shape{{Window{}, Window{}, random_window(false), random_window(false)}};
  const bool depthwise = draw(0, 2) == 0;
  shape.groups = depthwise ? draw(1, 20) : draw(1, 2);
  shape.in_channels = shape.groups * (depthwise ? draw(0, 1) * 3 + 1 : draw(1, 12));
  shape.out_channels = depthwise ? shape.in_channels : shape.groups * draw(1, 36);
  const Extents sizes = extents_of(shape.axes, &Window::input);
  const int64_t inputs = shape.group_inputs();
  const Layout from = random_layout(sizes, shape.in_channels);
  const Layout to = random_layout(shape.outputs(), shape.out_channels);
  const Layout filter{dense_strides(shape.filter(), inputs), 1};
  const auto x = random_values<Input>(volume(sizes) * shape.in_channels);
  const auto w = random_values<Weight>(shape.out_channels * inputs * shape.taps());
  const auto zeros =
      sizeof(Input) == 1 ? random_values<Input>(shape.in_channels) : std::vector<Input>(shape.in_channels);
  const std::vector<int32_t> weight_zeros(shape.out_channels, sizeof(Input) == 1 ? draw(0, 1) : 0);
  std::vector<Sum> y(volume(shape.outputs()) * shape.out_channels);
  std::vector<double> expected(y.size());
  each_tap(shape.axes[kHeight], shape.axes[kWidth], [&](int64_t pixel, int64_t tap, int64_t source) {
    for (int64_t k = 0; k < shape.out_channels; ++k) {
      for (int64_t i = 0, c = k / shape.group_outputs() * inputs; i < inputs; ++i, ++c) {
        const double value = x[source * from.strides[kWidth] + c * from.channel_stride] - zeros[c];
        expected[pixel * to.strides[kWidth] + k * to.channel_stride] +=
            value * (w[k * filter.strides[kBatch] + tap * inputs + i] - weight_zeros[k]);
      }
    }
  });
  if constexpr (sizeof(Input) == 1) {
    const ConvProblem<Int16Pairs> problem{shape,
                                          {x.data(), from, zeros.data()},
                                          {w.data(), filter, true, weight_zeros.data()},
                                          {.output = y.data(), .activation = {}},
                                          to};
    convolve(context(), *prepare_int8_conv(context(), problem), problem);
  } else {
    const ConvProblem<FloatFormat<Sum>> problem{
        shape, {x.data(), from}, {w.data(), filter}, {.output = y.data(), .activation = {}}, to, int16};
    convolve(context(), *prepare_float_conv<Sum>(context(), problem), problem);
  }
  compare(latest_algorithm(), y, expected, sizeof(Input) == 1 ? 0 : int16 ? 2e-3 : sizeof(Input) == 4 ? 2e-5 : 1e-12);
}

template <class T>
void check_pooling() {
  const bool planes = draw(0, 1) == 0;
  const int64_t count = draw(1, 40);
  PoolJob<T> job{nullptr, nullptr, planes ? count : 1, planes ? 1 : count, random_window(true), random_window(true),
                 {}};
  const int64_t inputs = job.vertical.input * job.horizontal.input;
  const int64_t outputs = job.vertical.output * job.horizontal.output;
  const auto x = random_values<T>(count * inputs);
  std::vector<T> y(count * outputs);
  std::vector<double> expected(y.size(), -128);
  each_tap(job.vertical, job.horizontal, [&](int64_t pixel, int64_t, int64_t source) {
    for (int64_t c = 0; c < count; ++c) {
      double& best = expected[planes ? c * outputs + pixel : pixel * count + c];
      best = std::max<double>(best, x[planes ? c * inputs + source : source * count + c]);
    }
  });
  run_layer(context(), *prepare_max_pool(context(), job), x.data(), y.data());
  compare("max_pool", y, expected, 0);
}

template <class T>
void check_matmul() {
  const int64_t n = draw(1, 20), m = draw(1, 20), p = draw(1, draw(0, 1) == 0 ? 8 : 70);
  const auto a = random_values<T>(n * m);
  const auto b = random_values<T>(m * p);
  const Matrices<const T> right =
      draw(0, 1) == 0 ? Matrices<const T>{b.data(), 0, p, 1} : Matrices<const T>{b.data(), 0, 1, m};
  std::vector<T> c(n * p);
  std::vector<double> expected(c.size());
  for (int64_t i = 0; i < n * p; ++i) {
    for (int64_t k = 0; k < m; ++k)
      expected[i] += a[i / p * m + k] * b[k * right.row_stride + i % p * right.column_stride];
  }
  matmul<T>(context(), {{a.data(), 0, m}, right, {c.data(), 0, p}, 1, n, m, p});
  compare("matmul", c, expected, 0);
}

}  // namespace
}  // namespace torch_ext

int main() {
  using namespace torch_ext;
  for (const std::string& target : supported_targets()) {
    force_target(target);
    for (const char* algorithm : algorithm_names()) {
      force_algorithm(algorithm);
      for (int round = 0; round < 10; ++round) {
        check_convolution<float, float, float>();
        check_convolution<float, float, float>(true);
        check_convolution<double, double, double>();
        check_convolution<uint8_t, int8_t, int32_t>();
        check_pooling<float>();
        check_pooling<int8_t>();
        check_matmul<float>();
        check_matmul<double>();
      }
    }
    std::printf("%s: %lld cases right so far\n", target.c_str(), static_cast<long long>(checked));
  }
  return checked > 0 ? 0 : 1;
}
