"""Moves the views around 1-D and linear layers down the graph until they cancel, so that fusion sees none."""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._lowering.activations import ARITHMETIC, COMMON
from torch_ext._lowering.images import (
    TO_FIRST,
    TO_LAST,
    as_image,
    as_signal,
    image_sizes,
    is_permute,
    is_unit_height,
    permuted,
)

aten = torch.ops.aten


def cancel_views(node: fx.Node) -> fx.Node | None:
    source = nodes.first_input(node)
    if is_unit_height(node, aten.unsqueeze.default) and is_unit_height(source, aten.squeeze.dim):
        return nodes.first_input(source)
    if is_permute(node, TO_FIRST) and is_permute(source, TO_LAST):
        return nodes.first_input(source)
    return None


def sink_view(node: fx.Node) -> fx.Node | None:
    """Turns f(view(x)) into view(f(x)), for an f that works on each element."""
    operands = [name for name, value in node.kwargs.items() if isinstance(value, fx.Node)]
    sources: list[Any] = [node.kwargs[name] for name in operands]
    is_norm = node.target in (aten.batch_norm.default, aten.prelu.default)
    if is_norm and len(sources) > 1:
        return None
    for source in sources:
        if (nodes.shape(source), nodes.dtype(source)) != (nodes.shape(node), nodes.dtype(node)):
            return None
        if not nodes.has_sure_rank(source):
            return None
    changes: dict[str, Any] = {name: value for name, value in node.kwargs.items() if isinstance(value, Tensor)}
    if any(is_unit_height(source, aten.squeeze.dim) for source in sources):
        if not is_norm:
            changes = {name: value.unsqueeze(-2) if value.dim() else value for name, value in changes.items()}
        changes |= {name: as_image(node, source) for name, source in zip(operands, sources, strict=True)}
        moved = nodes.add(node, node.target, **{**node.kwargs, **changes}, sizes=nodes.shape(changes[operands[0]]))
        return as_signal(node, moved)
    if not is_norm and any(
        is_permute(source, TO_LAST) and nodes.is_ours(nodes.first_input(source)) for source in sources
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
    changes = {next(iter(node.kwargs)): as_image(node, source), "pad": [*pad, 0, 0]}
    padded = nodes.add(node, node.target, **{**node.kwargs, **changes}, sizes=image_sizes(node))
    return as_signal(node, padded)


RULES: nodes.Rules = {
    aten.permute.default: cancel_views,
    aten.unsqueeze.default: cancel_views,
    aten.pad.default: _sink_pad,
    aten.constant_pad_nd.default: _sink_pad,
    **dict.fromkeys([*COMMON, *ARITHMETIC, aten.batch_norm.default], sink_view),
}
