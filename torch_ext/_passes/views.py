"""Moves views down the graph until they cancel, so that fusion sees none.

Conv1d runs between an unsqueeze and a squeeze, and a linear layer on a channels-last image between two permutes.
"""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._passes import nodes
from torch_ext._passes.activations import ACTIVATIONS, ARITHMETIC
from torch_ext._passes.steps import is_channels_last

aten = torch.ops.aten
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def _is_permute(node: Any, order: list[int]) -> bool:
    return nodes.calls(node, aten.permute.default) and [dim % 4 for dim in node.kwargs["dims"]] == order


def is_unit_height(node: Any, target: Any) -> bool:
    if not nodes.calls(node, target) or node.kwargs["dim"] != 2 or not nodes.has_sure_rank(node):
        return False
    sizes = nodes.shape(node if target is aten.unsqueeze.default else nodes.first_input(node))
    return len(sizes) == 4 and sizes[2] == 1


def permuted(like: fx.Node, source: fx.Node, order: list[int]) -> fx.Node:
    if _is_permute(source, TO_FIRST if order == TO_LAST else TO_LAST):
        return nodes.first_input(source)
    return nodes.add(like, aten.permute.default, source, order, sizes=[nodes.shape(source)[dim] for dim in order])


def behind_permute(node: Any) -> Any:
    """The image of which this is the channels-last view, if it is one."""
    return nodes.first_input(node) if _is_permute(node, TO_LAST) else None


def as_image(like: fx.Node, source: fx.Node) -> fx.Node:
    if is_unit_height(source, aten.squeeze.dim):
        return nodes.first_input(source)
    batch, channels, length = nodes.shape(source)
    return nodes.add(like, aten.unsqueeze.default, source, 2, sizes=(batch, channels, 1, length))


def cancel_views(node: fx.Node) -> fx.Node | None:
    source = nodes.first_input(node)
    if is_unit_height(node, aten.unsqueeze.default) and is_unit_height(source, aten.squeeze.dim):
        return nodes.first_input(source)
    if _is_permute(node, TO_FIRST) and _is_permute(source, TO_LAST):
        return nodes.first_input(source)
    return None


def sink_view(node: fx.Node) -> fx.Node | None:
    """Turns f(view(x)) into view(f(x)), for an f that works on each element."""
    operands = [name for name, value in node.kwargs.items() if isinstance(value, fx.Node)]
    sources: list[Any] = [node.kwargs[name] for name in operands]
    for source in sources:
        if (nodes.shape(source), nodes.dtype(source)) != (nodes.shape(node), nodes.dtype(node)):
            return None
        if not nodes.has_sure_rank(source):
            return None
    changes: dict[str, Any] = {name: value for name, value in node.kwargs.items() if isinstance(value, Tensor)}
    is_norm = node.target is aten.batch_norm.default
    if any(is_unit_height(source, aten.squeeze.dim) for source in sources):
        if not is_norm:
            changes = {name: value.unsqueeze(-2) if value.dim() else value for name, value in changes.items()}
        changes |= {name: as_image(node, source) for name, source in zip(operands, sources, strict=True)}
        moved = nodes.add(node, node.target, **{**node.kwargs, **changes}, sizes=nodes.shape(changes[operands[0]]))
        return nodes.add(node, aten.squeeze.dim, moved, 2)
    if not is_norm and any(
        _is_permute(source, TO_LAST) and nodes.is_ours(nodes.first_input(source)) for source in sources
    ):
        changes = {
            name: value[(None,) * (4 - value.dim())].permute(TO_FIRST) if value.dim() else value
            for name, value in changes.items()
        }
        changes |= {name: permuted(node, source, TO_FIRST) for name, source in zip(operands, sources, strict=True)}
        moved = nodes.add(node, node.target, **{**node.kwargs, **changes}, sizes=nodes.shape(changes[operands[0]]))
        return permuted(node, moved, TO_LAST)
    return None


def _sink_pad(node: fx.Node) -> fx.Node | None:
    """Pads the image rather than its squeezed row, so that the padding can fold into a Conv1d."""
    source: Any = nodes.first_input(node)
    pad: Any = node.kwargs["pad"]
    feeds_images = all(is_unit_height(user, aten.unsqueeze.default) for user in node.users)
    if len(nodes.shape(source)) != 3 or len(pad) != 2 or not feeds_images:
        return None
    batch, channels, length = nodes.shape(node)
    changes = {next(iter(node.kwargs)): as_image(node, source), "pad": [*pad, 0, 0]}
    padded = nodes.add(node, node.target, **{**node.kwargs, **changes}, sizes=(batch, channels, 1, length))
    return nodes.add(node, aten.squeeze.dim, padded, 2)


RULES = {
    aten.permute.default: cancel_views,
    aten.unsqueeze.default: cancel_views,
    aten.pad.default: _sink_pad,
    aten.constant_pad_nd.default: _sink_pad,
    **dict.fromkeys([*ACTIVATIONS, *ARITHMETIC, aten.batch_norm.default], sink_view),
}


def on_image(node: fx.Node, rule: nodes.Rule) -> fx.Node:
    """Applies a rule for images to a node on a batch of 1-D signals."""
    name, source = next(iter(node.kwargs.items()))
    batch, channels, length = nodes.shape(node)
    image = as_image(node, source)  # type: ignore[arg-type]
    moved = nodes.add(node, node.target, **{**node.kwargs, name: image}, sizes=(batch, channels, 1, length))
    return nodes.add(node, aten.squeeze.dim, rule(moved), 2)


def is_signal(node: Any) -> bool:
    """True for the result of one of our 1-D layers."""
    return is_unit_height(node, aten.squeeze.dim) and is_channels_last(nodes.first_input(node))
