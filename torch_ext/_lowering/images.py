"""The views around layers that run on images: Conv1d is one of height 1, and so is Linear on a channels-last one."""

from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._ir import engine

aten = torch.ops.aten
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def is_permute(node: Any, order: list[int]) -> bool:
    return nodes.calls(node, aten.permute.default) and [dim % 4 for dim in node.kwargs["dims"]] == order


def is_unit_height(node: Any, target: Any) -> bool:
    if not nodes.calls(node, target) or node.kwargs["dim"] != 2 or not nodes.has_sure_rank(node):
        return False
    sizes = nodes.shape(node if target is aten.unsqueeze.default else nodes.first_input(node))
    return len(sizes) == 4 and sizes[2] == 1


def is_signal(node: Any) -> bool:
    """True for the result of one of our 1-D layers."""
    return is_unit_height(node, aten.squeeze.dim) and engine.is_channels_last(nodes.first_input(node))


def permuted(like: fx.Node, source: fx.Node, order: list[int]) -> fx.Node:
    if is_permute(source, TO_FIRST if order == TO_LAST else TO_LAST):
        return nodes.first_input(source)
    sizes = [nodes.shape(source)[dim] for dim in order]
    return nodes.add_helper(like, aten.permute.default, source, order, sizes=sizes, of=source)


def as_image(like: fx.Node, source: fx.Node) -> fx.Node:
    if is_unit_height(source, aten.squeeze.dim):
        return nodes.first_input(source)
    batch, channels, length = nodes.shape(source)
    return nodes.add_helper(like, aten.unsqueeze.default, source, 2, sizes=(batch, channels, 1, length), of=source)


def as_signal(like: fx.Node, image: fx.Node) -> fx.Node:
    return nodes.add_helper(like, aten.squeeze.dim, image, 2, sizes=nodes.shape(like), of=image)


def image_sizes(signal: fx.Node) -> tuple[Any, ...]:
    batch, channels, length = nodes.shape(signal)
    return batch, channels, 1, length
