#include "ops/norm/norm.h"

#include <cmath>
#include <numeric>

#include "base/memory.h"

namespace torch_ext {
namespace {

constexpr double kOperationsPerElement = 0.5;
constexpr int64_t kFewestChunkPixels = 256;
constexpr int64_t kMostChunks = 16;  // each thread of the second layer merges them all

double work_of(const GroupNorm& norm) {
  return static_cast<double>(norm.images * norm.pixels * norm.channels) * kOperationsPerElement;
}

// Merges the moments of one image, and writes the terms of a CentringJob for so many pixels.
void find_terms(const GroupNorm& norm, const float* moments, int64_t repeats, float* terms) {
  const int64_t channels = norm.channels;
  const int64_t size = channels / norm.groups;
  const int64_t chunks = norm.chunks();
  const int64_t joined = norm.joined(), width = joined * channels;
  const auto count = static_cast<double>(size * norm.pixels);
  for (int64_t first = 0; first < channels; first += size) {
    const auto mean_of = [&](auto term) {
      double total = 0;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const auto pixels = static_cast<double>(even_part(norm.pixels / joined, chunks, chunk).size());
        for (int64_t pixel = 0; pixel < joined; ++pixel) {
          const float* own = moments + chunk * 3 * width + pixel * channels;
          for (int64_t c = first; c < first + size; ++c)
            total += term(pixels, double{own[c]} + own[width + c], own[2 * width + c]);
        }
      }
      return total / count;
    };
    const double mean = mean_of([](double pixels, double own, double) { return pixels * own; });
    const double variance = mean_of(
        [&](double pixels, double own, double squares) { return squares + pixels * (own - mean) * (own - mean); });
    const double inverse = 1 / std::sqrt(std::max(variance, 0.0) + norm.epsilon);
    for (int64_t c = first; c < first + size; ++c) {
      const double scale = inverse * (norm.weight != nullptr ? norm.weight[c] : 1);
      const double shift = (static_cast<float>(mean) - mean) * scale + (norm.bias != nullptr ? norm.bias[c] : 0);
      int64_t at = c;
      for (const double term : {mean, scale, shift}) {
        for (int64_t pixel = 0; pixel < repeats; ++pixel, at += channels) terms[at] = static_cast<float>(term);
      }
    }
  }
}

}  // namespace

Prepared prepare_row_norm(const Context& context, const NormJob& job) {
  const auto normalize = [job, kernel = context.rows().normalize](Range rows, const Buffers& buffers) {
    NormJob part = job;
    part.input = static_cast<const float*>(buffers.inputs[0]);
    part.residual = static_cast<const float*>(buffers.residual);
    part.output = static_cast<float*>(buffers.output);
    part.rows = rows;
    kernel(part);
  };
  const double work = static_cast<double>(job.rows.end * job.columns) * kOperationsPerElement;
  constexpr int64_t kBytes = sizeof(float);
  return split_layer(context, "norm", job.rows.end, work, normalize,
                     pointwise_rows(job.rows.end, {job.input_stride * kBytes}, job.output_stride * kBytes,
                                    job.output_stride * kBytes));
}

Prepared prepare_planar_group_norm(const Context& context, const GroupNorm& norm) {
  const int64_t columns = norm.channels / norm.groups * norm.pixels;
  return prepare_row_norm(context, {.input_stride = columns,
                                    .output_stride = columns,
                                    .rows = {0, norm.images * norm.groups},
                                    .columns = columns,
                                    .weight = norm.weight,
                                    .bias = norm.bias,
                                    .span = norm.pixels,
                                    .groups = norm.groups,
                                    .epsilon = static_cast<float>(norm.epsilon),
                                    .activation = norm.activation});
}

int64_t GroupNorm::chunks() const { return bounded(pixels / kFewestChunkPixels, 1, kMostChunks); }

int64_t GroupNorm::joined() const {
  constexpr int64_t kWidestVector = 16;
  return channels < 2 * kWidestVector ? std::gcd(pixels, kWidestVector / std::gcd(channels, kWidestVector)) : 1;
}

Prepared prepare_group_moments(const Context& context, const GroupNorm& norm) {
  const auto measure = [norm, kernel = context.rows().channel_moments](Range chunks, const Buffers& buffers) {
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      const Range rows = even_part(norm.pixels / norm.joined(), norm.chunks(), chunk % norm.chunks());
      const int64_t first = chunk / norm.chunks() * norm.pixels + rows.begin * norm.joined();
      const int64_t width = norm.joined() * norm.channels;
      kernel({static_cast<const float*>(buffers.inputs[0]) + first * norm.input_stride,
              norm.joined() * norm.input_stride, rows.size(), width,
              static_cast<float*>(buffers.output) + chunk * 3 * width});
    }
  };
  return split_layer(context, "moments", norm.images * norm.chunks(), work_of(norm), measure);
}

Prepared prepare_group_norm(const Context& context, const GroupNorm& norm, const std::optional<Pass>& pass) {
  constexpr int64_t kBlockElements = 4096;
  const int64_t joined = pass || norm.output_stride == norm.channels ? norm.joined() : 1;
  const auto normalize = [=, kernel = context.rows().centre_channels](Range rows, const Buffers& buffers) {
    const int64_t width = joined * norm.channels, image_rows = norm.pixels / joined;
    const int64_t input_stride = joined * norm.input_stride, output_stride = joined * norm.output_stride;
    const Scratch<float> terms(3 * width);
    const int64_t block = pass ? ceil_div(kBlockElements, width) : image_rows;
    const Scratch<float> staged(pass ? block * width : 0);
    const void* const passed = staged.data();
    for (int64_t first = rows.begin; first < rows.end;) {
      const int64_t image = first / image_rows;
      const int64_t end = smaller(rows.end, (image + 1) * image_rows);
      find_terms(norm, static_cast<const float*>(buffers.gate) + image * (norm.moments() / norm.images), joined,
                 terms.data());
      for (int64_t count = 0; first < end; first += count) {
        count = smaller(block, end - first);
        kernel({static_cast<const float*>(buffers.inputs[0]) + first * input_stride, input_stride,
                pass ? staged.data() : static_cast<float*>(buffers.output) + first * output_stride,
                pass ? width : output_stride, count, width, terms.data(), norm.activation});
        if (pass) pass->run({.inputs = &passed, .output = buffers.output}, {0, count * joined}, -first * joined);
      }
    }
  };
  return split_layer(context, "norm", norm.images * norm.pixels / joined, work_of(norm), normalize);
}

}  // namespace torch_ext
