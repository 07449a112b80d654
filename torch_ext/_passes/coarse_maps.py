"""Runs a 1x1 convolution before the upsampling that it reads, on fewer pixels. Both are linear, so the order is free.

Feature pyramids upsample coarse maps and join them to a fine one first. Each coarse map then gets its own columns of
the filter, and the results are added.
"""

from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir import engine
from torch_ext._lowering import resize

aten = torch.ops.aten
LEAST_GROWTH = 3  # of the number of pixels
FEWEST_CHANNELS = 48  # of a coarse map that the layer widens; fewer would not pay for upsampling the wider result
FIELDS = {"inputs", "weight", "bias", "groups", "stride", "dilation", "padding", *engine.ACTIVATION_FIELDS}


def _is_pointwise(conv: fx.Node) -> bool:
    fields = nodes.arguments(conv)
    window = {fields["groups"], *fields["stride"], *fields["weight"].shape[2:]}
    is_plain = fields.keys() <= FIELDS and fields["weight"].dtype == torch.float32
    return is_plain and window == {1} and not any(fields["padding"]) and len(nodes.shape(conv)) == 4


def _joined(source: Any) -> list[Any]:
    """The maps whose channels make up this one."""
    if nodes.calls(source, aten.cat.default) and source.kwargs["dim"] in (1, -3):
        return list(source.kwargs["tensors"])
    return [source] if "qparams" in source.kwargs else resize.concatenated(source) or [source]


def _is_coarse(value: fx.Node, outputs: int) -> bool:
    if not nodes.calls(value, *resize.MODES) or len(value.users) > 1 or resize.picks_pixels_by_layout(value):
        return False
    source = nodes.first_input(value)
    grows = engine.is_float_image(source) and facts(value).elements >= LEAST_GROWTH * facts(source).elements
    return grows and nodes.shape(value)[1] >= min(outputs, FEWEST_CHANNELS)


def _convolved(conv: fx.Node, source: fx.Node, weight: torch.Tensor, **changes: Any) -> fx.Node:
    fields = {name: value for name, value in conv.kwargs.items() if name not in ("inputs", *engine.ACTIVATION_FIELDS)}
    batch, inputs, *sizes = nodes.shape(source)
    fields |= {"weight": weight.contiguous(), **changes}
    layer = engine.add(conv, "conv", [source], (batch, len(weight), *sizes), **fields)
    elements = facts(source).elements // int(inputs) * len(weight)
    return describe(layer, layer, elements=elements, multiply_adds=elements * int(inputs))


def _upsampled(conv: fx.Node, like: fx.Node, source: fx.Node) -> fx.Node:
    node = nodes.add(conv, like.target, **{**like.kwargs, "input": source})
    return describe(node, like, shape=nodes.shape(conv), elements=facts(conv).elements, channels_last=True)


def _concatenated(conv: fx.Node, maps: list[fx.Node]) -> fx.Node:
    if len(maps) == 1:
        return maps[0]
    batch, _, *sizes = nodes.shape(conv)
    node = engine.add(conv, "affine", maps, (batch, sum(nodes.shape(each)[1] for each in maps), *sizes), axis=1)
    return describe(node, node, elements=sum(facts(each).elements for each in maps), multiply_adds=0, label="cat")


def _affine(conv: fx.Node, source: fx.Node, **epilogue: Any) -> fx.Node:
    node = engine.add(conv, "affine", [source], axis=1, **epilogue)
    return describe(node, node, multiply_adds=0, label="add")


def _convolve_before_upsampling(conv: fx.Node) -> fx.Node | None:
    source, fields = engine.source(conv), nodes.arguments(conv)
    if not _is_pointwise(conv) or not engine.is_float_image(source) or list(source.users) != [conv]:
        return None
    maps, weight = _joined(source), fields["weight"]
    upsampled = (
        {each for each in maps if _is_coarse(each, len(weight))} if all(map(engine.is_float_image, maps)) else set()
    )
    if not upsampled:
        return None
    coarse, fine = list[Any](), list[Any]()
    for each, columns in zip(maps, weight.split([int(nodes.shape(each)[1]) for each in maps], 1), strict=True):
        (coarse if each in upsampled else fine).append((each, columns))
    # Each part takes a share, since a large bias tells the engine not to round a layer to int16.
    bias = fields["bias"] / (len(coarse) + bool(fine)) if "bias" in fields else None
    total, *others = (
        _upsampled(conv, each, _convolved(conv, nodes.first_input(each), columns, bias=bias))
        for each, columns in coarse
    )
    for other in others:
        total = _affine(conv, other, residual=total)
    epilogue = {name: fields[name] for name in engine.ACTIVATION_FIELDS if name in fields}
    if fine:
        joined, columns = _concatenated(conv, [each for each, _ in fine]), torch.cat([each for _, each in fine], 1)
        total = _convolved(conv, joined, columns, bias=bias, residual=total, **epilogue)
    elif epilogue:
        total = _affine(conv, total, **epilogue)
    facts(total).fused = facts(conv).fused
    return total


RULES: nodes.Rules = {engine.Operator("conv"): _convolve_before_upsampling}
