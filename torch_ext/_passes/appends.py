"""Marks the concatenations that may append to a key-value cache in place. csrc/bindings/appending.h makes that safe."""

from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine
from torch_ext._passes.isolate import own


def mark_appends(graph: fx.Graph, caches: list[fx.Node]) -> None:
    """Of a finished graph, whose guards let these inputs have gaps."""
    for cache in caches:
        if len(readers := nodes.readers(cache)) != 1 or engine.kind(joined := readers[0]) != "concat":
            continue
        others = [user for user in nodes.readers(joined) if not engine.kind(user)]
        is_returned_once = len(others) == 1 and others[0].target is own and [*others[0].users] == [graph.output_node()]
        if is_returned_once and nodes.among(graph.output_node().args).count(others[0]) == 1:
            facts(joined).appends = True
