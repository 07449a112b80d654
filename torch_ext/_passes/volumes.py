"""Puts the windows that only the engine has into it: 3-D layers, any transposed convolution, and mirrored borders."""

from functools import partial
from typing import Any

import torch
from torch import fx

from torch_ext._arguments import named_padding
from torch_ext._library import ops
from torch_ext._passes import nodes, steps, views
from torch_ext._passes.nodes import require
from torch_ext._passes.windows import batch_of, pool_window, window_of

aten = torch.ops.aten
BORDERS = {"reflect": 1, "replicate": 2}
LARGEST_TRANSPOSED_STRIDE = 1024


def _filter(node: fx.Node, dims: int) -> dict[str, Any]:
    source, values = batch_of(node, dims, torch.float32), node.kwargs
    steps.require_constant(values["weight"], values["bias"])
    require(isinstance(values["groups"], int), "its groups depend on a size")
    fields = {name: window_of(node, dims, name, 1) for name in ("stride", "dilation")}
    return fields | {"inputs": [source], **{name: values[name] for name in ("weight", "bias", "groups")}}


def _conv(node: fx.Node) -> fx.Node:
    fields, padding = _filter(node, 3), node.kwargs["padding"]
    if isinstance(padding, str):
        sides = named_padding("conv", padding, fields["weight"], 3, fields["stride"], fields["dilation"])
    else:
        sides = window_of(node, 3, "padding", 0) * 2
    step = steps.add_step(node, "conv", **fields, padding=sides)
    return _fold_border(step) or step


def _transposed(dims: int, node: fx.Node) -> fx.Node:
    fields = _filter(node, dims)
    fields |= {"padding": window_of(node, dims, "padding", 0) * 2, "extra": window_of(node, dims, "output_padding", 0)}
    require(max(fields["stride"]) <= LARGEST_TRANSPOSED_STRIDE, "its stride is huge")
    if dims > 1:
        return steps.add_step(node, "transposed_conv", **fields)
    batch, channels, length = nodes.shape(node)
    fields["inputs"] = [views.as_image(node, *fields["inputs"])]
    image = steps.add_step(node, "transposed_conv", sizes=(batch, channels, 1, length), **fields)
    return nodes.add(node, aten.squeeze.dim, image, 2)


def _pool(node: fx.Node) -> fx.Node:
    source, values = batch_of(node, 3, torch.float32), node.kwargs
    steps.require_float(source)
    require(values.get("divisor_override") is None, "it overrides the divisor")
    kernel, stride, padding = pool_window(node, 3)
    fields: Any = {"kernel": kernel, "stride": stride, "padding": padding * 2, "ceil_mode": values["ceil_mode"]}
    if "dilation" in values:
        return steps.add_step(node, "max_pool", [source], dilation=window_of(node, 3, "dilation", 1), **fields)
    return steps.add_step(node, "avg_pool", [source], count_padding=values["count_include_pad"], **fields)


def _concatenation(node: fx.Node) -> fx.Node | None:
    sources: Any = node.kwargs["tensors"]
    if (
        node.kwargs["dim"] in (1, -2)
        and any(map(views.is_signal, sources))
        and all(len(nodes.shape(x)) == 3 for x in sources)
    ):
        steps.require_float(*sources)
        batch, channels, length = nodes.shape(node)
        image = steps.add_step(
            node, "pass", [views.as_image(node, each) for each in sources], (batch, channels, 1, length)
        )
        return nodes.add(node, aten.squeeze.dim, image, 2)
    if not steps.is_image(node) or node.kwargs["dim"] % len(nodes.shape(node)) != 1:  # type: ignore[operator]
        return None
    if not all(map(steps.is_image, sources)) or not any(map(steps.is_channels_last, sources)):
        return None
    steps.require_float(*sources)
    return steps.add_step(node, "pass", list(sources))


def _fold_border(conv: fx.Node) -> fx.Node | None:
    """Returns the node that has taken the convolution's place, if any has."""
    kind, fields = steps.step_of(conv) or ("", {})
    pad = fields["inputs"][0] if kind == "conv" and not any(fields["padding"]) else None
    if not nodes.calls(pad, aten.pad.default) or pad.kwargs["mode"] not in BORDERS:  # type: ignore[union-attr]
        return None
    source, sides, mode, _ = pad.kwargs.values()  # type: ignore[union-attr]
    if len(sides) != len(fields["padding"]) or not all(isinstance(side, int) and side >= 0 for side in sides):
        return None
    padding = [*sides[-2::-2], *sides[::-2]]
    return steps.extended(conv, pad, inputs=[source], padding=padding, border=BORDERS[mode])  # type: ignore[arg-type]


def _fold_flat_border(conv: fx.Node) -> None:
    _fold_border(conv)


RULES: dict[Any, nodes.Rule] = {
    aten.conv3d.default: _conv,
    aten.conv3d.padding: _conv,
    aten.conv_transpose1d.default: partial(_transposed, 1),
    aten.conv_transpose2d.input: partial(_transposed, 2),
    aten.conv_transpose3d.input: partial(_transposed, 3),
    aten.max_pool3d.default: _pool,
    aten.avg_pool3d.default: _pool,
    aten.cat.default: _concatenation,
    ops.fused_conv2d.default: _fold_flat_border,
}
