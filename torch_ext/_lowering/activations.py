"""The elementwise operators that the epilogue of a layer can apply."""

import math
from typing import Any

import torch
from torch import fx

from torch_ext._fx.nodes import require

aten = torch.ops.aten
ADD, SUB, MUL, DIV = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
ARITHMETIC = (ADD, SUB, MUL, DIV)

# For each overload, the name of the activation in our operators, and its parameters.
COMMON: dict[Any, Any] = {
    aten.relu.default: lambda _: ("relu",),
    aten.relu6.default: lambda _: ("clamp", 0.0, 6.0),
    aten.hardtanh.default: lambda a: ("clamp", a["min_val"], a["max_val"]),
    aten.clamp.default: lambda a: ("relu",) if (a["min"], a["max"]) == (0, None) else ("clamp", a["min"], a["max"]),
    aten.clamp_min.default: lambda a: ("relu",) if a["min"] == 0 else ("clamp", a["min"], None),
    aten.leaky_relu.default: lambda a: ("leaky_relu", a["negative_slope"]),
    aten.hardsigmoid.default: lambda _: ("hardsigmoid",),
    aten.hardswish.default: lambda _: ("hardswish",),
    aten.sigmoid.default: lambda _: ("sigmoid",),
    aten.silu.default: lambda _: ("silu",),
    aten.gelu.default: lambda a: ("gelu" if a["approximate"] == "none" else "gelu_tanh",),
}
ACTIVATIONS: dict[Any, Any] = COMMON | {
    aten.tanh.default: lambda _: ("tanh",),
    aten.mish.default: lambda _: ("mish",),
    aten.elu.default: lambda a: ("elu", a["alpha"] if (a["scale"], a["input_scale"]) == (1, 1) else None),
}


def activation_of(node: fx.Node) -> list[Any]:
    """As a field: a name and two numbers."""
    name, low, high = [*ACTIVATIONS[node.target](node.kwargs), 0, 0][:3]
    is_finite = all(isinstance(each, int | float) and math.isfinite(each) for each in (low, high))
    require(is_finite, "it lacks a finite, constant bound")
    require(name != "clamp" or low <= high, "its bounds cross")
    return [name, float(low), float(high)]
