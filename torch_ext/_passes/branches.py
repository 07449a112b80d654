"""Merges convolutions of one input whose results are added, as RepVGG's structural re-parameterization does.

Such blocks come as they were trained: a 3x3 convolution, a 1x1 and a batch norm, side by side. All are linear, so
their filters can be added instead of their results.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir import engine

aten = torch.ops.aten
WINDOW = ("groups", "stride", "dilation", "padding")
LINEAR = {"conv": {"inputs", "weight", "bias", *WINDOW}, "affine": {"inputs", "axis", "scale", "bias"}}


@dataclass(frozen=True)
class Branch:
    """conv(source, weight) + bias, in float64. Without a `conv`, the weight is a factor for each channel."""

    source: fx.Node
    weight: Tensor
    bias: Tensor
    conv: Any = None  # the node whose window it has
    parts: tuple[fx.Node, ...] = ()  # the nodes that it stands for

    def scaled(self, scale: Tensor, shift: Tensor) -> "Branch":
        weight = self.weight * scale.view(-1, *[1] * (self.weight.dim() - 1))
        return replace(self, weight=weight, bias=self.bias * scale + shift)


def _is_linear(node: Any, *allowed: str) -> bool:
    """True for a float32 convolution of images, or a scale and a shift of their channels, with no other fields."""
    kind = engine.kind(node)
    if kind not in LINEAR or not node.kwargs.keys() <= LINEAR[kind] | set(allowed) or len(node.kwargs["inputs"]) > 1:
        return False
    is_plain = node.kwargs["weight"].dtype == torch.float32 if kind == "conv" else node.kwargs["axis"] == 1
    return is_plain and engine.is_float_image(node) and engine.is_float_image(engine.source(node))


def _per_channel(node: fx.Node, value: Any) -> Tensor:
    return torch.ones(int(nodes.shape(node)[1]), dtype=torch.float64) * value


def _without_residual(node: fx.Node) -> Branch:
    fields, source = nodes.arguments(node), engine.source(node)
    bias = _per_channel(node, fields.get("bias", 0))
    if engine.kind(node) == "conv":
        return Branch(source, fields["weight"].double(), bias, node, (node,))
    inner = _branch(source, node).scaled(_per_channel(node, fields.get("scale", 1)), bias)
    return replace(inner, parts=(*inner.parts, node))


def _branch(value: fx.Node, reader: fx.Node) -> Branch:
    if _is_linear(value) and list(value.users) == [reader]:
        return _without_residual(value)
    return Branch(value, _per_channel(value, 1), _per_channel(value, 0))


def _taps(branch: Branch, axis: int) -> tuple[list[int], int]:
    """Where each tap lies from its output's own pixel, and by how much the image grows before the stride."""
    if branch.conv is None:
        return [0], 0
    step, (before, after) = branch.conv.kwargs["dilation"][axis], branch.conv.kwargs["padding"][axis::2]
    places = [tap * step - before for tap in range(branch.weight.size(2 + axis))]
    return places, after - places[-1]


def _as_filter(branch: Branch, like: Branch) -> Tensor | None:
    """The branch's weight, if it has the stride and the groups of the other."""
    groups, stride = (like.conv.kwargs[name] for name in ("groups", "stride"))
    if branch.conv is not None:
        fits = branch.conv.kwargs["groups"] == groups and list(branch.conv.kwargs["stride"]) == list(stride)
        return branch.weight if fits else None
    outputs, inputs = like.weight.shape[:2]
    # A plain residual is free in the epilogue, where neither int16 nor Winograd rounds it.
    if set(stride) != {1} or inputs * groups != outputs or (inputs > 1 and branch.weight.eq(1).all()):
        return None
    return (torch.eye(inputs, dtype=torch.float64).repeat(groups, 1) * branch.weight[:, None])[..., None, None]


def _added_into(wide: Branch, other: Branch) -> Branch | None:
    """None unless the wide branch has each of the other's taps, so that no multiplication is added."""
    if wide.conv is None or wide.source is not other.source or (part := _as_filter(other, wide)) is None:
        return None
    indices = []
    for axis in range(2):
        (places, growth), (own, own_growth) = _taps(wide, axis), _taps(other, axis)
        if growth != own_growth or not set(own) <= set(places):
            return None
        indices.append(torch.tensor([places.index(place) for place in own]))
    weight = wide.weight.clone()
    weight[:, :, indices[0][:, None], indices[1]] += part
    return Branch(wide.source, weight, wide.bias + other.bias, wide.conv, wide.parts + other.parts)


def _as_conv(node: fx.Node, branch: Branch | None) -> fx.Node | None:
    if branch is None or branch.conv is None:
        return None
    weight, bias = branch.weight.float(), branch.bias.float()
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return None
    fields = {name: branch.conv.kwargs[name] for name in WINDOW} | {
        name: node.kwargs.get(name) for name in engine.ACTIVATION_FIELDS
    }
    conv = engine.add(node, "conv", [branch.source], weight=weight, bias=bias, **fields)
    others = [part for part in branch.parts if part is not branch.conv]
    return describe(
        conv,
        branch.conv,
        multiply_adds=sum(facts(part).multiply_adds for part in branch.parts),
        int16=all(facts(part).int16 for part in branch.parts if engine.kind(part) == "conv"),
        fused=sum(((nodes.label(part), *facts(part).fused) for part in others), facts(branch.conv).fused),
    )


def _sum_as_conv(node: fx.Node, a: Branch, b: Branch) -> fx.Node | None:
    return _as_conv(node, _added_into(a, b) or _added_into(b, a))


def _origin(value: Any) -> Any:
    """What a branch that ends in this value may start from."""
    while _is_linear(value) and len(value.users) == 1:
        value = engine.source(value)
    return value


def _merge_residual(node: fx.Node) -> fx.Node | None:
    if not _is_linear(node, "residual", *engine.ACTIVATION_FIELDS):
        return None
    residual: Any = node.kwargs.get("residual")
    if residual is None:  # a batch norm after the sum
        return _as_conv(node, _without_residual(node)) if engine.kind(node) == "affine" else None
    if not engine.is_float_image(residual) or _origin(residual) is not _origin(engine.source(node)):
        return None
    return _sum_as_conv(node, _without_residual(node), _branch(residual, node))


def _merge_difference(node: fx.Node) -> fx.Node | None:
    a, b, alpha = nodes.arguments(node).values()
    if alpha != 1 or a is b or not all(map(engine.is_float_image, (node, a, b))) or _origin(a) is not _origin(b):
        return None
    if not nodes.shape(a) == nodes.shape(b) == nodes.shape(node):
        return None
    return _sum_as_conv(node, _branch(a, node), _branch(b, node).scaled(_per_channel(b, -1), _per_channel(b, 0)))


RULES: nodes.Rules = {
    **dict.fromkeys(map(engine.Operator, LINEAR), _merge_residual),
    aten.sub.Tensor: _merge_difference,
}
