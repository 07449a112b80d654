"""Where a model reads one token of a result, as a classifier does, the layers before compute only that token."""

from functools import partial
from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._ir import engine
from torch_ext._lowering.views import FARTHEST_BOUND
from torch_ext._passes import tokenwise
from torch_ext._passes.tokenwise import Axes, Reads

aten = torch.ops.aten
QUERIES = 2  # the dimension of attention's result


def index_of(node: fx.Node) -> int | None:
    """Of a node that picks one index along a dimension."""
    fields = nodes.arguments(node)
    if nodes.calls(node, aten.select.int) and not nodes.among([fields["dim"], fields["index"]]):
        return fields["index"]
    if not nodes.calls(node, aten.slice.Tensor) or nodes.among(list(fields.values())[1:]):
        return None
    start, end = fields["start"] or 0, FARTHEST_BOUND if fields["end"] is None else fields["end"]
    return start if (end >= FARTHEST_BOUND if start == -1 else end == start + 1) else None


def one_token(like: fx.Node, value: Any, axes: Axes, index: int) -> fx.Node:
    """It is empty if the index is out of range."""
    sizes = tokenwise.resized(nodes.sizes(value), axes, (1,))
    return nodes.add_helper(like, aten.slice.Tensor, value, axes[0], index, index + 1 or None, sizes=sizes, of=value)


def _reads_of(node: fx.Node, axes: Axes, index: int) -> Reads | None:
    if engine.kind(node) != "attention":
        return tokenwise.reads_of(node, axes)
    (query, *others), mask, length = nodes.arguments(node)["inputs"], node.kwargs.get("mask"), nodes.shape(node)[2]
    sees_all = not node.kwargs.get("causal") or (index == -1 and nodes.sizes(others[0])[2] == length)
    if axes != (QUERIES,) or not sees_all or any(query is each or mask is each for each in others):
        return None
    reads: Any = {query: axes}
    if mask is not None:
        reads[mask] = tokenwise.broadcast_axes(mask, nodes.shape(node), axes)
    return reads if None not in reads.values() and all(map(nodes.has_sure_sizes, (query, *others))) else None


def _compute_one_token(reader: fx.Node) -> None:
    source, index = nodes.first_input(reader), index_of(reader)
    if index is None or not isinstance(source, fx.Node) or len(source.users) > 1 or not nodes.has_sure_rank(source):
        return
    axis = nodes.arguments(reader)["dim"] % len(nodes.shape(source))
    if nodes.shape(source)[axis] == 1:
        return
    region = tokenwise.region_before({reader: {source: (axis,)}}, partial(_reads_of, index=index))
    if not any(map(engine.kind, region)):
        return
    for node in tokenwise.narrow(region, (1,), partial(one_token, index=index)):
        if node.kwargs.get("causal"):
            nodes.update(node, causal=False)
    nodes.update(reader, **({"index": 0} if "index" in reader.kwargs else {"start": 0, "end": 1}))


RULES: nodes.Rules = dict.fromkeys([aten.select.int, aten.slice.Tensor], _compute_one_token)
