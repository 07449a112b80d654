#include "ops/recurrent/recurrent.h"

#include "base/memory.h"
#include "ops/conv/conv.h"

namespace torch_ext {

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
                                                         .int16 = p.int16}));
  }
  threads.at_most(side_by_side ? count : 1).share(count, [&](int64_t index) {
    const Recurrence::Direction& own = p.directions[index];
    const Scratch<float> from_state(p.batch * gates);
    for (int64_t done = 0; done < p.steps; ++done) {
      const int64_t step = index == 0 ? done : p.steps - 1 - done;
      run_layer(inner, *products[index], own.hidden, from_state.data());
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
