"""Spells a node as a step of the engine. docs/programs.md lists the steps and their fields."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._library import ops
from torch_ext._passes import nodes

aten = torch.ops.aten
Step = tuple[str, dict[str, Any]]  # its kind, and its fields: numbers, nodes for values, and tensors for weights
VALUES = ("inputs", "residual", "gate")
VIEWS = ("slice", "flatten", "unflatten")


def _window(values: Any, *names: str) -> dict[str, Any]:
    counts = {name: 4 if name == "padding" else 2 for name in names}
    return {name: list(values[name]) * (count // max(1, len(values[name]))) for name, count in counts.items()}


def _epilogue(values: Any) -> dict[str, Any]:
    fields = {name: values.get(name) for name in ("bias", "residual", "output_range")}
    if values["activation"] != "none":
        fields["activation"] = [values["activation"], float(values["low"]), float(values["high"])]
    return fields


def _weighted(values: Any) -> dict[str, Any]:
    fields = {"inputs": values["input"], "weight": values["weight"], **_epilogue(values)}
    if "weight_scale" in values:
        fields["scale"] = values["weight_scale"]
        fields["ranges"] = [values["input_range"], *([] if fields["residual"] is None else [values["residual_range"]])]
    return fields


def _conv(node: Any) -> Step:
    values = node.kwargs
    window = _window(values, "stride", "padding", "dilation") | {"groups": values["groups"]}
    return "int8_conv" if "weight_scale" in values else "conv", _weighted(values) | window


def _linear(node: Any) -> Step | None:
    if len(nodes.shape(node)) in (0, 4):  # to the engine, four dimensions are an image
        return None
    return "int8_linear" if "weight_scale" in node.kwargs else "linear", _weighted(node.kwargs)


def _transposed_conv(node: Any) -> Step:
    values = {**node.kwargs, "extra": node.kwargs["output_padding"]}
    return "transposed_conv", _weighted(values) | _window(values, "stride", "padding", "extra")


def _pool(node: Any) -> Step:
    values = {**node.kwargs, "kernel": node.kwargs["kernel_size"]}
    values["stride"] = values["stride"] or values["kernel"]
    fields = {
        "inputs": values["input"],
        "ceil_mode": values["ceil_mode"],
        **_window(values, "kernel", "stride", "padding"),
    }
    if "dilation" in values:
        return "max_pool", fields | _window(values, "dilation")
    return "avg_pool", fields | {"count_padding": values["count_include_pad"], "ranges": values["input_range"]}


def _pass(node: Any) -> Step:
    values = node.kwargs
    factor = "gate" if len(nodes.shape(values["scale"])) == 4 else "scale"
    fields = {"inputs": values["inputs"], "ranges": values["ranges"] or None, factor: values["scale"]}
    return "pass", fields | _epilogue(values) | {"bias": values["shift"]}


def _slice(node: Any) -> Step | None:
    source, dim, start, end, step = node.kwargs.values()
    sizes = nodes.shape(source)
    if len(sizes) != 4 or dim not in (1, -3) or step != 1 or nodes.among([start, end]) or not nodes.is_fixed(sizes[1]):
        return None
    first, last, _ = slice(start, end).indices(int(sizes[1]))
    return "slice", {"inputs": source, "channels": [first, max(first, last)]}


def _flatten(node: Any) -> Step | None:
    source, start, end = node.kwargs.values()
    return ("flatten", {"inputs": source}) if len(nodes.shape(source)) == 4 and (start, end % 4) == (1, 3) else None


def _unflatten(node: Any) -> Step | None:
    source, dim, sizes = node.kwargs.values()
    fits = len(nodes.shape(source)) == 2 and dim == 1 and list(sizes[1:]) == [1, 1]
    return ("unflatten", {"inputs": source}) if fits else None


SPELLINGS: dict[Any, Callable[[Any], Step | None]] = {
    ops.fused_conv2d.default: _conv,
    ops.quantized_conv2d.default: _conv,
    ops.fused_linear.default: _linear,
    ops.quantized_linear.default: _linear,
    ops.fused_conv_transpose2d.default: _transposed_conv,
    ops.max_pool2d.default: _pool,
    ops.avg_pool2d.default: _pool,
    ops.global_avg_pool2d.default: lambda n: ("mean", {"inputs": n.kwargs["input"], "ranges": n.kwargs["input_range"]}),
    ops.fused_elementwise.default: _pass,
    ops.interleave_channels.default: lambda n: ("interleave", {"inputs": list(n.kwargs.values())}),
    aten.slice.Tensor: _slice,
    aten.flatten.using_ints: _flatten,
    aten.unflatten.int: _unflatten,
}


def step_of(node: fx.Node) -> Step | None:
    """Each field is a list. None if the node stays an operator of its own, as one in float64 does."""
    if not nodes.calls(node, *SPELLINGS) or not nodes.has_sure_rank(node):
        return None
    if nodes.dtype(node) not in (torch.float32, None) or (step := SPELLINGS[node.target](node)) is None:
        return None
    fields = {name: list(v) if isinstance(v, list | tuple) else [v] for name, v in step[1].items() if v is not None}
    for name, items in fields.items():
        if any(isinstance(item, fx.Node) != (name in VALUES) for item in items):
            return None  # a constant for an input, or a weight that is computed in each call
        if any(isinstance(item, Tensor) and name == "scale" and item.dim() != 1 for item in items):
            return None
    return step[0], fields
