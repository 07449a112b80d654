// Lists the operators that PyTorch runs for the calling thread, for the report. It changes nothing that they do.
#pragma once

#include "bindings/controls.h"

namespace torch_ext {

bool set_logging(bool on);
std::vector<controls::LoggedOperator> take_logged_operators();

}  // namespace torch_ext
