"""Makes a module of a captured graph, with the checks of all that it assumed."""

import torch

from torch_ext._capture.capture import Capture
from torch_ext._runtime.emit import Emitter
from torch_ext._runtime.modules import OptimizedModule
from torch_ext._runtime.weights import arm_barriers

# The numbers of ATen's ScalarType, which saved files of every release rely on.
SCALAR_TYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32),
    torch.bfloat16,
)


def _checks(part: Capture) -> list[str]:
    calls, rules = [], part.rules
    for index, (name, sizes) in enumerate(zip(part.interface.names, rules.fixed, strict=True)):
        # Never empty: AOTInductor passes an empty list of sizes as None.
        margins = ", ".join(([] if index else rules.margins) or ["0"])
        calls.append(f"check_sizes.default(input_{index}, {sizes}, [{margins}], {rules.description!r})")
        if index in part.dtypes and set(part.dtypes[index]) <= set(SCALAR_TYPES):
            dtypes = list(map(SCALAR_TYPES.index, part.dtypes[index]))
            calls.append(f"check_dtype.default(input_{index}, {dtypes}, {name!r})")
        if index in part.layouts:
            calls.append(f"check_layout.default(input_{index}, {part.layouts[index]}, {name!r})")
    return [f"torch.ops.torch_ext.{call}" for call in calls]


def graph_module(part: Capture) -> OptimizedModule:
    emitter = Emitter(part.graph, _checks(part))
    module = OptimizedModule.from_source(
        emitter.methods(part.interface.names, part.interface.outputs), emitter.function(), emitter.remembering()
    )
    for name, tensor in emitter.buffers.items():
        module.register_buffer(name, tensor)
    arm_barriers(emitter.buffers.values())
    module._literals = frozenset(emitter.literals)
    return module
