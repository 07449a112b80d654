// Finds, from the masks of a model's attention, the tokens of a padded batch that can reach an output.
#include "bindings/checks.h"

namespace torch_ext {
namespace {

constexpr float kHidingTerm = -1e30F;  // its exponential is 0, whatever the score

// Of one sample's mask, which is heads x queries x keys: the keys from the first to the last that any query sees.
template <class T>
Range visible_keys(const at::TensorAccessor<const T, 3>& mask, bool true_hides, Range found) {
  const int64_t keys = mask.size(2);
  const auto count = [&](int64_t dim) { return mask.stride(dim) == 0 ? smaller(1, mask.size(dim)) : mask.size(dim); };
  for (int64_t head = 0; head < count(0); ++head) {
    for (int64_t query = 0; query < count(1); ++query) {
      const auto row = mask[head][query];
      const auto hides = [&](int64_t key) {
        if constexpr (std::is_same_v<T, bool>) return row[key] == true_hides;
        return row[key] <= kHidingTerm;
      };
      Range own{0, keys};
      while (own.begin < keys && hides(own.begin)) ++own.begin;
      // Finite terms leave such a query an even mean of all keys.
      if (own.begin == keys && !std::is_same_v<T, bool>) return {0, keys};
      if (own.begin == keys) continue;
      while (own.end > found.end && hides(own.end - 1)) --own.end;
      found = {smaller(found.begin, own.begin), larger(found.end, own.end)};
    }
  }
  return found;
}

// Each mask broadcasts to batch x heads x queries x `length`. The tokens at `read` are needed in any case.
std::vector<Tensor> needed_tokens(at::TensorList masks, at::IntArrayRef true_hides, c10::SymInt batch,
                                  c10::SymInt length, at::IntArrayRef read) {
  TORCH_CHECK(!masks.empty() && masks.size() == true_hides.size(), "_needed_tokens: each mask needs a flag");
  const Checks checks("_needed_tokens", masks[0]);
  for (const Tensor& mask : masks) {
    checks.rank("mask", mask, 4, "(batch, heads, queries, keys)");
    checks.dtype("mask", mask, {at::kFloat, at::kBool});
  }
  const auto made = [&](c10::SymIntArrayRef sizes) { return new_output(checks.op, masks[0], sizes, at::kLong); };
  const Tensor samples = made({batch * length}), positions = made({batch * length}), spans = made({batch, 3});
  const Tensor rows = made({std::move(batch), std::move(length)});
  if (!masks[0].is_cpu()) return {samples, positions, spans, rows};

  const int64_t tokens = rows.size(1);
  for (const Tensor& each : {samples, positions, rows}) std::fill_n(each.data_ptr<int64_t>(), each.numel(), -1);
  for (int64_t sample = 0, row = 0; sample < rows.size(0); ++sample) {
    Range found{tokens, 0};
    for (const int64_t given : read) {
      const int64_t place = given < 0 ? given + tokens : given;
      if (place >= 0 && place < tokens) found = {smaller(found.begin, place), larger(found.end, place + 1)};
    }
    for (size_t i = 0; i < masks.size(); ++i) {
      const Tensor mask = masks[i].expand({rows.size(0), -1, -1, tokens});
      found = mask.scalar_type() == at::kBool
                  ? visible_keys<bool>(mask.accessor<const bool, 4>()[sample], true_hides[i] != 0, found)
                  : visible_keys<float>(mask.accessor<const float, 4>()[sample], false, found);
    }
    if (found.size() <= 0) found = {0, smaller(1, tokens)};
    std::ranges::copy(std::array{row, found.begin, found.size()}, spans.data_ptr<int64_t>() + 3 * sample);
    for (int64_t position = found.begin; position < found.end; ++position, ++row) {
      samples.data_ptr<int64_t>()[row] = sample;
      positions.data_ptr<int64_t>()[row] = position;
      rows.data_ptr<int64_t>()[sample * tokens + position] = row;
    }
  }
  return {samples, positions, spans, rows};
}

}  // namespace

// The results are each needed token's sample and position, padded with -1; the `spans` of the engine's attention; and
// each token's place among the needed ones, or -1.
TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_operator<needed_tokens>(
      library, "_needed_tokens(Tensor[] masks, int[] true_hides, SymInt batch, SymInt length, int[] read) -> Tensor[]");
}

}  // namespace torch_ext
