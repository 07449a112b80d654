#include "bindings/int8_call.h"

#include "bindings/weight_cache.h"
#include "ops/conv/conv.h"

namespace torch_ext {

void Int8Call::run(const ConvShape& shape, const QuantEpilogue& epilogue, const ConvLayouts& layouts) const {
  const bool signed_input = input.scalar_type() == at::kChar;
  // The zero points as bytes: first the padding pixel, and all together what the packings depend on.
  std::string use(input_zero_points.size() + weight_zero_points.size() + 1, signed_input ? 's' : 'u');
  std::copy(weight_zero_points.begin(), weight_zero_points.end(),
            std::copy(input_zero_points.begin(), input_zero_points.end(), use.data()));
  const auto kept = keep_weights ? packings_of(weight, use) : nullptr;
  const ConvProblem<Int16Pairs> problem{
      .shape = shape,
      .input = {static_cast<const uint8_t*>(input.const_data_ptr()), layouts.input,
                reinterpret_cast<const uint8_t*>(use.data()), signed_input},
      .filter = {weight.const_data_ptr(), layouts.weight, weight.scalar_type() == at::kChar, weight_zero_points.data(),
                 kept.get()},
      .epilogue = epilogue,
      .output = layouts.output};
  const Context context = aten_context();
  convolve(context, *as_operator(op, [&] { return prepare_int8_conv(context, problem); }), problem);
}

}  // namespace torch_ext
