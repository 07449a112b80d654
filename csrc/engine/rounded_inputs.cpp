#include "engine/rounded_inputs.h"

#include <utility>

namespace torch_ext::engine {

void round_inputs_apart(Plan& plan) {
  std::vector<Stage> stages;
  for (Stage& reader : plan.stages) {
    if (std::optional<Layer::Rounding> rounding = reader.layer->split_off_rounding()) {
      const Address rounded{plan.first_temporary() + std::ssize(plan.temporaries)};
      plan.temporaries.push_back({rounding->result_bytes});
      const auto written = static_cast<double>(rounding->written_bytes);
      stages.push_back({.layer = std::move(rounding->layer),
                        .inputs = {std::exchange(reader.inputs[0], rounded)},
                        .output = rounded,
                        .operators = reader.operators,
                        .from = reader.from,
                        .to = reader.from,
                        .bytes = 3 * written});  // it reads twice as many
      reader.bytes -= written;
    }
    stages.push_back(std::move(reader));
  }
  plan.stages = std::move(stages);
}

}  // namespace torch_ext::engine
