"""The elementwise operators that the epilogue of a layer can apply."""

from typing import Any

import torch

aten = torch.ops.aten

# For each overload, the name of the activation in our operators, and its two parameters.
ACTIVATIONS: dict[Any, Any] = {
    aten.relu.default: lambda _: ("relu", 0.0, 0.0),
    aten.relu6.default: lambda _: ("clamp", 0.0, 6.0),
    aten.hardtanh.default: lambda a: ("clamp", a["min_val"], a["max_val"]),
    aten.clamp.default: lambda a: (
        ("relu", 0.0, 0.0) if (a["min"], a["max"]) == (0, None) else ("clamp", a["min"], a["max"])
    ),
    aten.clamp_min.default: lambda a: ("relu", 0.0, 0.0) if a["min"] == 0 else ("clamp", a["min"], None),
    aten.leaky_relu.default: lambda a: ("leaky_relu", a["negative_slope"], 0.0),
    aten.hardsigmoid.default: lambda _: ("hardsigmoid", 0.0, 0.0),
    aten.hardswish.default: lambda _: ("hardswish", 0.0, 0.0),
    aten.sigmoid.default: lambda _: ("sigmoid", 0.0, 0.0),
    aten.silu.default: lambda _: ("silu", 0.0, 0.0),
    aten.gelu.default: lambda a: ("gelu" if a["approximate"] == "none" else "gelu_tanh", 0.0, 0.0),
}
ACTIVATION_ARGUMENTS = ("activation", "low", "high")  # what our operators call those three

ADD, SUB, MUL, DIV = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
ARITHMETIC = (ADD, SUB, MUL, DIV)
