"""Skips the tokens of a padded batch that every attention masks and that no output shows.

Each call finds them from the masks. The other tokens of all samples are packed into one sequence, which the layers
take as a batch of one, and attention is told where each sample's lie.
"""

import operator
from functools import partial
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir import engine
from torch_ext._library import ops
from torch_ext._passes import tokenwise
from torch_ext._passes.glue import lowerable
from torch_ext._passes.tokenwise import Axes, Reads
from torch_ext._passes.unread_tokens import index_of, one_token

aten = torch.ops.aten
HEADS = (0, 2)  # the dimensions of samples and of tokens in attention's operands
MASK_VIEWS = (aten.slice.Tensor, aten.unsqueeze.default, aten.expand.default)
PACKED = (1, sympy.Symbol("needed_tokens", integer=True, nonnegative=True))


def _extent(value: Any, axes: Axes = HEADS) -> tuple[Any, ...]:
    return tuple(nodes.sizes(value)[axis] for axis in axes)


def _is_masked_attention(node: fx.Node) -> bool:
    """A finite mask and a causal one could together leave a query only masked keys, which would then count."""
    if engine.kind(node) != "attention" or not isinstance(mask := node.kwargs.get("mask"), fx.Node):
        return False
    query, key, value = operands = nodes.arguments(node)["inputs"]
    is_sure = all(isinstance(each, fx.Node) and nodes.has_sure_sizes(each) for each in (*operands, mask))
    has_samples = len(nodes.shape(mask)) == 4 and nodes.shape(mask)[0] != 1 and _extent(key) == _extent(value)
    is_causal = node.kwargs.get("causal")
    return is_sure and has_samples and _extent(query)[0] == _extent(key)[0] and not is_causal


def _keys(attention: fx.Node) -> fx.Node:
    return nodes.arguments(attention)["inputs"][1]


def _size_before(before: fx.Node, size: Any) -> Any:
    """None if no earlier value has it."""
    if nodes.is_fixed(size):
        return int(size)
    holders = (node for node in before.graph.nodes if node < before and nodes.has_sure_sizes(node))
    holder = next((node for node in holders if size in nodes.shape(node) and nodes.has_sure_rank(node)), None)
    return holder and nodes.size_of(before, holder, nodes.shape(holder).index(size))


def _hoist(node: fx.Node) -> None:
    """Each layer may take its own view of one mask. Those move up, so that all masks are known before the first."""
    is_view = nodes.calls(node, *MASK_VIEWS) and not facts(node).fence
    if node.op == "call_function" and (is_view or nodes.is_size_query(node)) and node.all_input_nodes:
        for source in node.all_input_nodes:
            _hoist(source)
        place = max([*node.all_input_nodes, *node.graph.find_nodes(op="placeholder")])
        if place.next is not node:
            place.append(node)


def _view(like: fx.Node, kind: str, value: Any, sizes: Any, **fields: Any) -> fx.Node:
    node = engine.add_glue(like, kind, [value], sizes, **fields)
    dtype = nodes.dtype(value) or value.dtype
    return describe(node, node, dtype=dtype, channels_last=False, elements=0, memory=None, left="")


def _permuted(like: fx.Node, value: Any, order: list[int]) -> Any:
    sizes = [nodes.sizes(value)[dim] for dim in order]
    return value if order == sorted(order) else _view(like, "permute", value, sizes, order=order)


def _gathered(like: fx.Node, value: Any, axes: Axes, indices: list[fx.Node], counts: tuple[Any, ...]) -> Any:
    """The indices broadcast to two dimensions, which take the place of `axes`."""
    order = [*axes, *(dim for dim in range(len(nodes.sizes(value))) if dim not in axes)]
    value = _permuted(like, value, order)
    sizes = (*counts, *nodes.sizes(value)[2:])
    if len(indices) == 1:
        value = _view(like, "select", value, nodes.sizes(value)[1:], axis=0, index=0)
    picked = _view(like, "gather", value, sizes, indices=indices, axis=0, out_of_range="raises")
    return _permuted(like, picked, [order.index(dim) for dim in sorted(order)])


class _Packing:
    """What `_needed_tokens` has found in a call."""

    def __init__(self, attentions: list[fx.Node], sizes: list[Any], read: list[int], before: fx.Node) -> None:
        pairs = dict.fromkeys((each.kwargs["mask"], int(bool(each.kwargs.get("decomposed")))) for each in attentions)
        masks, true_hides = map(list, zip(*pairs, strict=True))
        self.extent, self._length = _extent(_keys(attentions[0])), sizes[1]
        with before.graph.inserting_before(before):
            arguments = nodes.named_arguments(ops._needed_tokens.default, (masks, true_hides, *sizes, read), {})
            found = before.graph.call_function(ops._needed_tokens.default, *arguments)
            results = [before.graph.call_function(operator.getitem, (found, index)) for index in range(4)]
        for node, shape in zip(results, [PACKED[1:], PACKED[1:], (self.extent[0], 3), self.extent], strict=True):
            describe(node, node, dtype=torch.int64, shape=shape, sure_dtype=True, padded=shape == PACKED[1:])
        self.samples, self.positions, self.spans, self.rows = results

    def pack(self, like: fx.Node, value: Any, axes: Axes) -> Any:
        if axes[0] is None:
            sizes = tokenwise.resized(nodes.sizes(value), axes, PACKED)
            return _view(like, "gather", value, sizes, indices=[self.positions], axis=axes[1], out_of_range="raises")
        samples = _view(like, "reshape", self.samples, PACKED, axis=0, count=0, shape=[1])
        return _gathered(like, value, axes, [samples, self.positions], PACKED)

    def inform(self, attention: fx.Node, **fields: Any) -> None:
        """It takes the length of a sample from its mask."""
        mask = nodes.arguments(attention)["mask"]
        mask = _view(attention, "expand", mask, nodes.shape(mask), shape=[-1, -1, -1, self._length])
        nodes.update(attention, mask=mask, spans=self.spans, **fields)

    def unpack(self, reader: fx.Node, axes: Axes) -> None:
        """For a node that reads one token of each sample."""
        rows = one_token(reader, self.rows, (1,), index_of(reader))  # type: ignore[arg-type]
        token = _gathered(reader, nodes.first_input(reader), axes, [rows], (self.extent[0], 1))
        nodes.update(reader, self=token, **({"index": 0} if "index" in reader.kwargs else {"start": 0, "end": 1}))


def _token_readers(graph: fx.Graph, extent: tuple[Any, ...]) -> dict[fx.Node, Reads]:
    readers = {}
    for node in graph.nodes:
        if index_of(node) is not None and nodes.has_sure_rank(source := nodes.first_input(node)):
            sizes = nodes.sizes(source)
            tokens = nodes.arguments(node)["dim"] % len(sizes)
            if sizes[tokens] == extent[1] and extent[0] in sizes[:tokens]:
                readers[node] = {source: (sizes.index(extent[0]), tokens)}
    return readers


def _reads_of(node: fx.Node, axes: Axes, attentions: list[fx.Node], movable: set[fx.Node]) -> Reads | None:
    if node in attentions:
        inputs = nodes.arguments(node)["inputs"]
        return dict.fromkeys(inputs, HEADS) if axes == HEADS and _extent(inputs[0]) == _extent(inputs[1]) else None
    reads = tokenwise.reads_of(node, axes) if node in movable else None
    return reads if reads and all(own[1] is not None or own[0] is None for own in reads.values()) else None


def skip_padded_tokens(graph: fx.Graph) -> None:
    if len(attentions := list(filter(_is_masked_attention, graph.nodes))) < 2:
        return
    masks = [nodes.arguments(each)["mask"] for each in attentions]
    for mask in masks:
        _hoist(mask)
    extent, last_mask = _extent(_keys(attentions[-1])), max(masks)
    attentions = [each for each in attentions if each > last_mask and _extent(_keys(each)) == extent]
    if not attentions or extent[1] == 1:
        return
    readers = _token_readers(graph, extent)
    for node in attentions:
        query, *others = nodes.arguments(node)["inputs"]
        readers[node] = {} if query in others else dict.fromkeys(others, HEADS)

    def region_of(movable: Any) -> dict[fx.Node, tuple[Axes, Reads]]:
        later = {node for node in graph.nodes if node > last_mask and (node in movable or engine.kind(node))}
        return tokenwise.region_before(readers, partial(_reads_of, attentions=attentions, movable=later))

    # A packed value must not leave the engine, since tracers cannot know its size.
    if region_of(set(graph.nodes)).keys().isdisjoint(attentions):
        return
    region = region_of(lowerable(graph))
    readers = {node: reads for node, reads in readers.items() if node not in region and region.keys() & reads.keys()}
    attentions = [node for node in attentions if node in region or node in readers]
    if region.keys().isdisjoint(attentions):
        return
    if None in (sizes := [_size_before(next(iter(region)), size) for size in extent]):
        return
    read = sorted({index for index in map(index_of, readers) if index is not None})
    packing = _Packing(attentions, sizes, read, before=next(iter(region)))
    for node in tokenwise.narrow(region, PACKED, packing.pack):
        if node in attentions:
            packing.inform(node, packed_queries=True)
        facts(node).fused += ("no padding",) * (engine.kind(node) is not None)
    for node, reads in readers.items():
        if node in attentions:
            for operand in reads.keys() - region.keys():
                tokenwise.swap(node, operand, packing.pack(node, operand, HEADS))
            packing.inform(node)
        else:
            packing.unpack(node, *reads.values())
    nodes.remove_unused(graph)
