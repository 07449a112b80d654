"""Convolutions and pools, in one to three dimensions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._arguments import int_list, named_padding
from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._fx.nodes import require
from torch_ext._ir import engine
from torch_ext._library import ops
from torch_ext._lowering import images

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float64)
BORDERS = {"reflect": 1, "replicate": 2}
LARGEST_TRANSPOSED_STRIDE = 1024


def _require_batch(node: fx.Node, dims: int, *dtypes: torch.dtype) -> None:
    source = nodes.first_input(node)
    nodes.require_dtype(node, *(dtypes if dims < 3 else dtypes[:1]))
    require(isinstance(source, fx.Node), "its input is a constant")
    nodes.require_sure_rank(source)
    require(len(nodes.shape(source)) == dims + 2, "its input has no batch dimension")


def _window(node: fx.Node, dims: int, name: str, unit: int, otherwise: str = "") -> list[int]:
    """An argument for each dimension of the image. `unit` is what it is along a height of 1."""
    value: Any = node.kwargs[name] if node.kwargs[name] != [] or not otherwise else node.kwargs[otherwise]
    require(not nodes.among(value), f"its {name} depends on a size")
    values = int_list(value)
    return [unit] * (2 - dims) + (values * dims if len(values) == 1 else values)


def _on_image(node: fx.Node, dims: int, kind: str, **fields: Any) -> fx.Node:
    """A 1-D layer runs on an image of height 1."""
    source = nodes.first_input(node)
    image = images.as_image(node, source) if dims == 1 else source
    layer = engine.add(node, kind, [image], images.image_sizes(node) if dims == 1 else None, **fields)
    facts(layer).sure_dtype = kind != "max_pool" or nodes.has_sure_dtype(source)
    return images.as_signal(node, layer) if dims == 1 else layer


def _filter(node: fx.Node, dims: int) -> dict[str, Any]:
    weight, bias, groups = (nodes.arguments(node)[name] for name in ("weight", "bias", "groups"))
    require(isinstance(groups, int), "its groups depend on a size")
    weight = weight.unsqueeze(2) if dims == 1 and isinstance(weight, Tensor) else weight
    window = {name: _window(node, dims, name, 1) for name in ("stride", "dilation")}
    return {"weight": weight, "bias": bias, "groups": groups, **window}


def _conv(dims: int, node: fx.Node) -> fx.Node:
    _require_batch(node, dims, *FLOATS)
    fields, padding = _filter(node, dims), node.kwargs["padding"]
    if nodes.among(
        [fields["weight"], fields["bias"]]
    ):  # it is packed in every call, since nothing tells when it changes
        require(dims == 2 and not isinstance(padding, str), "its weight is computed in each call")
        return nodes.add(
            node, ops.conv2d.default, nodes.first_input(node), **fields, padding=_window(node, 2, "padding", 0)
        )
    if isinstance(padding, str):
        sides = named_padding("conv", padding, fields["weight"], max(2, dims), fields["stride"], fields["dilation"])
    else:
        sides = _window(node, dims, "padding", 0) * 2
    return _on_image(node, dims, "conv", **fields, padding=sides)


def _transposed(dims: int, node: fx.Node) -> fx.Node:
    _require_batch(node, dims, torch.float32)
    fields = _filter(node, dims)
    require(isinstance(fields["weight"], Tensor), "its parameters are computed in each call")
    engine.require_supported(fields["weight"], dtypes=(torch.float32, *nodes.NARROW))
    engine.require_constant(fields["bias"])
    require(max(fields["stride"]) <= LARGEST_TRANSPOSED_STRIDE, "its stride is huge")
    padding, extra = (_window(node, dims, name, 0) for name in ("padding", "output_padding"))
    return _on_image(node, dims, "transposed_conv", **fields, padding=padding * 2, output_padding=extra)


def _plain_transposed(dims: int, node: fx.Node) -> fx.Node | None:
    """One whose weight can take a scale for each of its outputs."""
    weight = node.kwargs["weight"]
    if not isinstance(weight, Tensor) or node.kwargs["groups"] != 1 or max(_window(node, dims, "dilation", 1)) > 1:
        return None
    has_gaps = any(s > k for s, k in zip(_window(node, dims, "stride", 1)[-dims:], weight.shape[2:], strict=True))
    return None if has_gaps else _transposed(dims, node)


def _pool(dims: int, node: fx.Node) -> fx.Node:
    values, averages = node.kwargs, "dilation" not in node.kwargs
    _require_batch(node, dims, *FLOATS[: 1 if averages else 2])
    require(values.get("divisor_override") is None, "it overrides the divisor")
    if dims == 3:
        engine.require_float(nodes.first_input(node))
    fields = {
        "kernel": _window(node, dims, "kernel_size", 1),
        "stride": _window(node, dims, "stride", 1, otherwise="kernel_size"),
        "padding": _window(node, dims, "padding", 0) * 2,
        "ceil_mode": values["ceil_mode"],
    }
    if averages:
        return _on_image(node, dims, "avg_pool", **fields, count_include_pad=values["count_include_pad"])
    return _on_image(node, dims, "max_pool", **fields, dilation=_window(node, dims, "dilation", 1))


def _adaptive_avg_pool(node: fx.Node) -> fx.Node:
    _require_batch(node, 2, torch.float32)
    require(_window(node, 2, "output_size", 1) == [1, 1], "its output is larger than one pixel")
    return _on_image(node, 2, "global_avg_pool")


def _mean(node: fx.Node) -> fx.Node | None:
    source, dims = nodes.first_input(node), nodes.arguments(node)["dim"]
    is_spatial = isinstance(dims, list | tuple) and sorted(dim % 4 for dim in dims) == [2, 3]
    is_image = len(nodes.shape(source)) == 4 and nodes.has_sure_rank(source)
    if not is_spatial or not is_image or {nodes.dtype(source), nodes.dtype(node)} != {torch.float32}:
        return None
    pooled = engine.add(node, "global_avg_pool", [source], (*nodes.shape(source)[:2], 1, 1))
    if node.kwargs["keepdim"]:
        return pooled
    return nodes.add_helper(node, aten.flatten.using_ints, pooled, 1, sizes=nodes.shape(node), of=pooled)


def _fold_border(conv: fx.Node) -> None:
    pad = engine.source(conv)
    if any(nodes.arguments(conv)["padding"]) or not nodes.calls(pad, aten.pad.default):
        return
    source, sides, mode, _ = pad.kwargs.values()
    is_fixed = all(isinstance(side, int) and side >= 0 for side in sides)
    if mode in BORDERS and is_fixed and len(sides) == len(nodes.arguments(conv)["padding"]):
        engine.extended(conv, pad, inputs=[source], padding=[*sides[-2::-2], *sides[::-2]], border=BORDERS[mode])


def _float64_conv(node: fx.Node) -> fx.Node | None:
    values = nodes.arguments(node)
    if nodes.dtype(node) != torch.float64:
        return None
    terms = [values.get(name) for name in ("weight", "bias", "residual", "stride", "padding", "dilation", "groups")]
    return nodes.add(node, ops.fused_conv2d.default, engine.source(node), *terms, *values.get("activation", ()))


def _lone_max_pool(node: fx.Node) -> fx.Node | None:
    """The single operator takes any dtype, and pools contiguous images as they lie."""
    source, values = engine.source(node), nodes.arguments(node)
    is_near_layer = engine.is_channels_last(source) or images.is_unit_height(source, aten.unsqueeze.default)
    if len(values["kernel"]) == 3 or (engine.is_float(source) and is_near_layer):
        return None
    window = values["kernel"], values["stride"], values["padding"][:2], values["dilation"], values["ceil_mode"]
    return nodes.add(node, ops.max_pool2d.default, source, *window)


IMAGE_RULES: nodes.Rules = {
    **dict.fromkeys([aten.conv1d.default, aten.conv1d.padding], partial(_conv, 1)),
    **dict.fromkeys([aten.conv2d.default, aten.conv2d.padding], partial(_conv, 2)),
    aten.conv_transpose1d.default: partial(_plain_transposed, 1),
    aten.conv_transpose2d.input: partial(_plain_transposed, 2),
    aten.max_pool1d.default: partial(_pool, 1),
    aten.max_pool2d.default: partial(_pool, 2),
    aten.avg_pool2d.default: partial(_pool, 2),
    aten.adaptive_avg_pool2d.default: _adaptive_avg_pool,
    aten.mean.dim: _mean,
}
# These take a batch norm in their epilogue, and not in their weight.
VOLUME_RULES: nodes.Rules = {
    **dict.fromkeys([aten.conv3d.default, aten.conv3d.padding], partial(_conv, 3)),
    aten.conv_transpose3d.input: partial(_transposed, 3),
}
OTHER_RULES: nodes.Rules = {
    aten.conv_transpose1d.default: partial(_transposed, 1),
    aten.conv_transpose2d.input: partial(_transposed, 2),
    aten.avg_pool1d.default: partial(_pool, 1),
    aten.max_pool3d.default: partial(_pool, 3),
    aten.avg_pool3d.default: partial(_pool, 3),
}
BORDER_RULES: nodes.Rules = {engine.Operator("conv"): _fold_border}
# For what the engine cannot run.
SINGLE_OPERATOR_RULES: nodes.Rules = {
    engine.Operator("conv"): _float64_conv,
    engine.Operator("max_pool"): _lone_max_pool,
}
