"""Sees through the views that cut rows into heads and join them again, by trying them on a tensor with no data."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._passes import nodes, steps

aten = torch.ops.aten
RESHAPES = (aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int, aten.unsqueeze.default, aten.squeeze.dim)
REORDERS = (aten.transpose.int, aten.permute.default, aten.mT.default)
CUTS = (
    aten.select.int,
    aten.slice.Tensor,
    aten.unbind.int,
    *(aten.chunk.default, aten.split.Tensor),
    aten.split_with_sizes.default,
)


def _is_known_view(node: Any) -> bool:
    if nodes.calls(node, operator.getitem):
        return _is_known_view(nodes.first_input(node))
    if not nodes.calls(node, *RESHAPES, *REORDERS, *CUTS) or not isinstance(source := nodes.first_input(node), fx.Node):
        return False
    if node.target not in CUTS:
        return nodes.has_sure_rank(node)
    return node.all_input_nodes == [source] and nodes.is_fixed(nodes.shape(source)[node.kwargs["dim"]])


def views_above(node: fx.Node) -> Iterator[tuple[fx.Node, Tensor, Tensor]]:
    """Each dense value that `node` is a view of, the farthest first, with stand-ins for the two."""
    chain = [node]
    while _is_known_view(chain[-1]):
        chain.append(nodes.first_input(chain[-1]))
    free = {symbol for each in chain for size in nodes.shape(each) for symbol in getattr(size, "free_symbols", ())}
    unlike = {symbol: 32 * (23 + 6 * index) for index, symbol in enumerate(sorted(free, key=str))}

    def sizes(each: fx.Node) -> list[int]:
        return [size if isinstance(size, int) else int(size.subs(unlike)) for size in nodes.shape(each)]

    for top in range(len(chain) - 1, 0, -1):
        if len(nodes.shape(chain[top])) != 3 or not nodes.has_sure_rank(chain[top]):
            continue
        try:
            base = value = torch.empty(sizes(chain[top]), device="meta")
            for each in chain[top - 1 :: -1]:
                value = (
                    value.view(sizes(each))
                    if each.target in RESHAPES
                    else nodes.run(each, {nodes.first_input(each): value})
                )
        except (RuntimeError, TypeError):  # a reshape that must copy
            continue
        yield chain[top], base, value


def _lies_as(value: Tensor, strides: Any) -> bool:
    return all(
        size == 1 or own == wanted for size, own, wanted in zip(value.shape, value.stride(), strides, strict=True)
    )


def as_rows(like: fx.Node, heads: Any) -> Any:
    """The rows that hold these heads side by side, or else the heads themselves."""
    sizes = nodes.shape(heads)
    if len(sizes) != 4 or not nodes.is_fixed(sizes[3]):
        return heads
    for rows, base, value in views_above(heads):
        batch, tokens, channels = nodes.shape(rows)
        strides = (base.stride(0), value.size(3), base.stride(1), 1)
        first, count = value.storage_offset(), value.size(1) * value.size(3)
        if (
            (batch, tokens) == (sizes[0], sizes[2])
            and nodes.is_fixed(channels)
            and _lies_as(value, strides)
            and first + count <= channels
        ):
            if count == channels:
                return rows
            return steps.add_helper(
                like, aten.slice.Tensor, rows, 2, first, first + count, sizes=(batch, tokens, count)
            )
    return heads


def _cancel(node: fx.Node) -> fx.Node | None:
    for rows, base, value in views_above(node) if len(nodes.shape(node)) == 3 else ():
        if nodes.is_ours(rows) and nodes.shape(rows) == nodes.shape(node) and _lies_as(value, base.stride()):
            return rows
    return None


RULES: dict[Any, nodes.Rule] = {aten.reshape.default: _cancel, aten.flatten.using_ints: _cancel}
