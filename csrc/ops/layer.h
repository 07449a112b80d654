// A layer is prepared once for a shape, and then only runs. Single operators and the engine use the same ones.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ops/context.h"
#include "ops/row_geometry.h"

namespace torch_ext {

// Where one call's tensors are. Their sizes and strides are those that the layer was prepared for.
struct Buffers {
  const void* const* inputs = nullptr;
  const void* residual = nullptr;
  const void* gate = nullptr;  // a float for each image and channel
  void* output = nullptr;
  bool input_in_cache = false, output_in_cache = false;  // and so not worth prefetching
};

// It holds its plan and its packed weights, and borrows the plain ones.
class Layer {
 public:
  Layer() = default;
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;
  virtual ~Layer() = default;

  // Tasks may run in any order, on any threads, and for several calls at once. None checks anything or takes a lock.
  virtual void run(int64_t task, const Buffers& buffers) const = 0;

  // A layer that has a geometry can also make any whole tiles of its rows, on one thread, with the same bits.
  virtual RowGeometry row_geometry() const { return {}; }
  virtual void run_rows(Range, const Buffers&) const {}

  // Gives up rounding its input to int16, if that is worth a stage of its own. Its input is from then on the result of
  // the layer that it returns, which must not outlive it.
  struct Rounding {
    std::unique_ptr<Layer> layer;
    int64_t result_bytes = 0, written_bytes = 0;
  };
  virtual std::optional<Rounding> split_off_rounding() { return std::nullopt; }

  void keep_alive(std::shared_ptr<const void> borrowed) { borrowed_.push_back(std::move(borrowed)); }

  int64_t tasks = 1;
  int64_t threads = 1;  // how many the work is worth
  const char* algorithm = "";
  bool int16 = false;  // in some of its products

 private:
  std::vector<std::shared_ptr<const void>> borrowed_;
};
using Prepared = std::unique_ptr<Layer>;

// A layer of `count` like items, of which each thread takes one range: work(range, buffers). It may have a geometry
// whose rows are those items.
template <class Work>
Prepared split_layer(const Context& context, const char* name, int64_t count, double vector_operations, Work work,
                     RowGeometry rows = {}) {
  struct Split final : Layer {
    Split(RowGeometry rows, int64_t count, Work work) : rows(std::move(rows)), count(count), work(std::move(work)) {}
    void run(int64_t task, const Buffers& buffers) const override { work(even_part(count, tasks, task), buffers); }
    RowGeometry row_geometry() const override { return rows; }
    void run_rows(Range items, const Buffers& buffers) const override { work(items, buffers); }
    RowGeometry rows;
    int64_t count;
    Work work;
  };
  auto layer = std::make_unique<Split>(std::move(rows), count, std::move(work));
  layer->tasks = layer->threads = bounded(count, 1, context.threads.worth(vector_operations).count);
  layer->algorithm = name;
  return layer;
}

inline void run_layer(const Context& context, const Layer& layer, const Buffers& buffers) {
  context.threads.at_most(layer.threads).share(layer.tasks, [&](int64_t task) { layer.run(task, buffers); });
}

inline void run_layer(const Context& context, const Layer& layer, const void* input, void* output) {
  run_layer(context, layer, {.inputs = &input, .output = output});
}

}  // namespace torch_ext
