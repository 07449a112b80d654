#include "ops/recurrent/recurrent.h"

#include "base/cpu.h"
#include "base/memory.h"
#include "ops/conv/conv.h"

namespace torch_ext {

namespace {

// A small batch waits for its weights. Where those outgrow L2, every other step takes them in reverse, and so begins
// with the ones that are still there.
int64_t slices_of_weights(const Recurrence& p, int64_t gates) {
  constexpr int64_t kLargestBatch = 8;
  const int64_t bytes = gates * p.size * (p.int16 ? 2 : 4);
  return p.batch <= kLargestBatch && bytes > share_of_l2(0.5) ? ceil_div(bytes, share_of_l2(0.125)) : 1;
}

void run_step(const Context& context, const Layer& product, bool in_reverse, const void* state, void* gates) {
  context.threads.at_most(product.threads).split(product.tasks, [&](Range tasks) {
    for (int64_t done = 0; done < tasks.size(); ++done)
      product.run(in_reverse ? tasks.end - 1 - done : tasks.begin + done, {.inputs = &state, .output = gates});
  });
}

}  // namespace

void run_recurrence(const Context& context, const Recurrence& recurrence) {
  const Recurrence& p = recurrence;
  const int64_t gates = (p.directions[0].cell != nullptr ? 4 : 3) * p.size;
  const int64_t count = std::ssize(p.directions);
  // Directions need no barrier between them, so they are the first choice for sharing the work.
  const Threads threads =
      context.threads.worth(static_cast<double>(p.steps * p.batch * gates) * static_cast<double>(p.size) / 8);
  const bool side_by_side = count > 1 && threads.count == count;
  Context inner = context;
  inner.threads = context.threads.at_most(side_by_side ? 1 : threads.count);

  ConvShape shape{{}, p.size, gates};
  shape.axes[kWidth] = {p.batch, p.batch};
  std::vector<Prepared> products;
  products.reserve(count);
  for (const Recurrence::Direction& direction : p.directions) {
    products.push_back(prepare_float_conv<float>(inner, {.shape = shape,
                                                         .input = {nullptr, {dense_strides(shape.outputs(), p.size)}},
                                                         .filter = direction.filter,
                                                         .epilogue = {.bias = direction.bias, .activation = {}},
                                                         .output = {dense_strides(shape.outputs(), gates)},
                                                         .int16 = p.int16,
                                                         .slices = slices_of_weights(p, gates)}));
  }
  threads.at_most(side_by_side ? count : 1).share(count, [&](int64_t index) {
    const Recurrence::Direction& own = p.directions[index];
    const Scratch<float> from_state(p.batch * gates);
    for (int64_t done = 0; done < p.steps; ++done) {
      const int64_t step = index == 0 ? done : p.steps - 1 - done;
      run_step(inner, *products[index], done % 2 == 1, own.hidden, from_state.data());
      for (int64_t sample = 0; sample < p.batch; ++sample) {
        context.rows().cell({own.gates + step * p.gates.step + sample * p.gates.sample, &from_state[sample * gates],
                             p.size, own.hidden + sample * p.size,
                             own.cell != nullptr ? own.cell + sample * p.size : nullptr,
                             own.output + step * p.output.step + sample * p.output.sample});
      }
    }
  });
}

}  // namespace torch_ext
