#include "ops/conv/rounded_filter.h"

namespace torch_ext {
namespace {

// All taps of a channel share its factor, as they must under Winograd's transforms.
void make_balance(const Context& context, const ConvProblem<Float32>& problem, const FilterPanels& panels,
                  int64_t run_length, float* balance) {
  const int64_t channels = problem.shape.in_channels;
  const int64_t depth = problem.shape.taps() * channels;
  const Scratch<float> plain(depth * panels.widest());
  std::vector<float> shares(depth);
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    read_filter<Float32>(context, problem.shape, problem.filter, panels.columns(panel), {0, channels}, plain.data());
    context.rows().weigh_rows({plain.data(), depth, panels.columns(panel).width}, shares.data());
  }
  for (int64_t k = channels; k < depth; ++k) shares[k % channels] += shares[k];
  for (int64_t k = 0; k < run_length; ++k) balance[k] = shares[k % channels];
  finish_balance(balance, run_length);
}

}  // namespace

RoundedFilter::RoundedFilter(const Context& context, const ConvProblem<Float32>& problem, PackingKey key,
                             const FilterPanels& panels, int64_t runs, int64_t run_length,
                             const std::function<void(FilterColumns, float*)>& pack)
    : panels_(panels), sections_(run_length), depth_(runs * sections_.packed_depth()) {
  balance_ =
      packed_filter<float>(context, problem.filter, {&context.rows().weigh_rows, 1, run_length}, 2 * run_length, 1,
                           [&](int64_t, float* to) { make_balance(context, problem, panels, run_length, to); });
  const auto pack_panel = [&](int64_t panel, int16_t* all) {
    const FilterColumns columns = panels.columns(panel);
    const Scratch<float> floats(runs * run_length * columns.width);
    pack(columns, floats.data());
    for (int64_t run = 0; run < runs; ++run) {
      round_panel(context, sections_, &floats[run * run_length * columns.width], columns.width, balance(),
                  all + panels.padded_begin(panel) * depth_ + run * sections_.packed_depth() * columns.width);
    }
  };
  key.rounded = true;
  weights_ = packed_filter<int16_t>(context, problem.filter, key, checked_product(panels.padded_columns(), depth_),
                                    panels.count(), pack_panel);
}

}  // namespace torch_ext
