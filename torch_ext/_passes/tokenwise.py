"""Finds the nodes that treat each token on its own, and so can run on fewer tokens."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir import engine
from torch_ext._lowering import elementwise

aten = torch.ops.aten
Axes = tuple[Any, ...]  # the dimensions that count a value's tokens, with None for one along which it broadcasts
Reads = dict[Any, Axes]  # the operands of which a node reads only the same tokens
ROW_LAYERS = ("linear", "rotated_linear", "layer_norm", "rms_norm")
COPIES = (aten.to.dtype, aten._to_copy.default, aten.contiguous.default, aten.clone.default, aten.alias.default)


def tensor_operands(node: fx.Node) -> list[Any]:
    return [each for each in nodes.leaves(node.kwargs) if isinstance(each, Tensor) or nodes.dtype(each)]


def broadcast_axes(operand: Any, sizes: tuple[Any, ...], axes: Axes) -> Axes | None:
    """Of an operand that broadcasts to these sizes. None if its own may be 1 in one call and not in another."""
    own = (1,) * (len(sizes) - len(nodes.sizes(operand))) + nodes.sizes(operand)
    if not nodes.has_sure_sizes(operand) or any(own[axis] not in (1, sizes[axis]) for axis in axes):
        return None
    return tuple(None if own[axis] == 1 else axis - len(sizes) + len(nodes.sizes(operand)) for axis in axes)


def _source_dim(node: fx.Node, dim: int) -> int | None:
    """For a node that only moves values: the dimension of its input that becomes this one, unchanged."""
    fields, rank, source = nodes.arguments(node), len(nodes.shape(node)), nodes.sizes(nodes.first_input(node))
    if node.target is aten.permute.default:
        return fields["dims"][dim] % rank
    if node.target in (aten.transpose.int, aten.mT.default):
        first, second = fields.get("dim0", -2) % rank, fields.get("dim1", -1) % rank
        return {first: second, second: first}.get(dim, dim)
    if node.target in (aten.slice.Tensor, aten.cat.default):
        return None if fields["dim"] % rank == dim else dim
    if node.target is aten.select.int:
        return dim + (dim >= fields["dim"] % (rank + 1))
    if node.target is aten.unsqueeze.default:
        return None if fields["dim"] % rank == dim else dim - (dim > fields["dim"] % rank)
    return dim if _reshapes(node) and source[: dim + 1] == nodes.shape(node)[: dim + 1] else None


def _reshapes(node: fx.Node) -> bool:
    return node.target in (aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)


def reads_of(node: fx.Node, axes: Axes) -> Reads | None:
    """None unless the node makes each token from the same token of its operands."""
    shape, fields, operands = nodes.shape(node), nodes.arguments(node), tensor_operands(node)
    is_free = not (facts(node).pinned or facts(node).fence or nodes.varies(node) or None in axes)
    if not is_free or not all(engine.is_supported(each) and nodes.has_sure_sizes(each) for each in (node, *operands)):
        return None
    if engine.kind(node) in ROW_LAYERS:
        is_by_rows = fields.get("axis", -1) in (-1, len(shape) - 1) and max(axes) < len(shape) - 1
        return dict.fromkeys(filter(None, [engine.source(node), fields.get("residual")]), axes) if is_by_rows else None
    if node.target in COPIES or (node.target in elementwise.GLUE and nodes.has_tag(node, torch.Tag.pointwise)):
        reads: Any = {each: broadcast_axes(each, shape, axes) for each in operands}
        return None if None in reads.values() else reads
    if not operands or nodes.among([fields.get(name) for name in ("dim", "dim0", "dim1", "dims")]):
        return None
    if _reshapes(node) and not all(map(nodes.is_fixed, shape[max(axes) + 1 :])):
        return None
    moved = tuple(_source_dim(node, axis) for axis in axes)
    has_one_rank = len({len(nodes.sizes(each)) for each in operands}) == 1
    return dict.fromkeys(operands, moved) if has_one_rank and None not in moved else None


def region_before(
    readers: dict[fx.Node, Reads], reads_by: Callable[[fx.Node, Axes], Reads | None]
) -> dict[fx.Node, tuple[Axes, Reads]]:
    """The nodes, in order, of whose results only these readers' tokens are needed."""
    needs: dict[Any, dict[fx.Node, Axes]] = defaultdict(dict)
    region: dict[fx.Node, tuple[Axes, Reads]] = {}
    node = max(readers)
    while node.op != "root":
        reads, wanted = readers.get(node), needs.pop(node, {})
        if len(wanted) == len(node.users) and len(choices := set(wanted.values())) == 1 and node.op == "call_function":
            axes = choices.pop()
            if (own := reads_by(node, axes)) is not None:
                region[node], reads = (axes, own), own
        for operand, axes in (reads or {}).items():
            needs[operand][node] = axes
        node = node.prev
    return dict(reversed(region.items()))


def resized(sizes: tuple[Any, ...], axes: Axes, counts: tuple[Any, ...]) -> tuple[Any, ...]:
    changes = dict(zip(axes, counts, strict=True))
    return tuple(changes.get(dim, size) for dim, size in enumerate(sizes))


def narrow(
    region: dict[fx.Node, tuple[Axes, Reads]], counts: tuple[Any, ...], take: Callable[[fx.Node, Any, Axes], Any]
) -> Iterator[fx.Node]:
    """Gives each node, and then makes it compute `counts` tokens. take(reader, value, axes) picks those of a value."""
    taken: dict[Any, Any] = {}
    for node, (axes, reads) in region.items():
        yield node
        for operand, own in reads.items():
            if operand not in region and set(own) != {None}:
                if (operand, own) not in taken:
                    taken[operand, own] = take(node, operand, own)
                swap(node, operand, taken[operand, own])
        describe(node, node, shape=resized(nodes.shape(node), axes, counts))
    for node, (axes, _) in region.items():
        if _reshapes(node):  # its arguments may name the old sizes
            first, shape = max(axes) + 1, list(map(int, nodes.shape(node)[max(axes) + 1 :]))
            count = len(nodes.sizes(source := nodes.first_input(node))) - first
            node.target = engine.Operator("reshape")
            node.kwargs = {"inputs": [source], "axis": first, "count": count, "shape": shape}
            describe(node, node, label="", channels_last=False)


def swap(node: fx.Node, old: Any, new: Any) -> None:
    node.kwargs = fx.node.map_aggregate(node.kwargs, lambda leaf: new if leaf is old else leaf)  # type: ignore[assignment]
