"""Lets the engine update a key-value cache in place. csrc/bindings/appending.h makes that safe."""

import itertools
import sys

import torch
from torch import fx

from torch_ext._fx import aliases, nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir import engine
from torch_ext._library import ops
from torch_ext._passes.isolate import own
from torch_ext._passes.writes import has_plain_form, writes_slices

aten = torch.ops.aten


def _is_returned_once(node: fx.Node) -> bool:
    end = node.graph.output_node()
    return [*node.users] == [end] and nodes.among(end.args).count(node) == 1


def _only_way_out(result: fx.Node) -> fx.Node | None:
    """The one node through which a result of the engine leaves it. Another could hand its memory to the caller."""
    others = [user for user in nodes.readers(result) if not engine.kind(user)]
    return others[0] if len(others) == 1 and others[0].target is own else None


def mark_appends(graph: fx.Graph, caches: list[fx.Node]) -> None:
    """Of a finished graph, whose guards let these inputs have gaps. A sliding window keeps a slice of the result."""
    for cache in caches:
        if len(readers := nodes.readers(cache)) != 1 or engine.kind(joined := readers[0]) != "concat":
            continue
        if (kept := _only_way_out(joined)) is None:
            continue
        while len(kept.users) == 1 and next(iter(kept.users)).target is aten.slice.Tensor:
            kept = next(iter(kept.users))
        if _is_returned_once(kept):
            facts(joined).appends = True
            if kept.target is not own:
                with graph.inserting_after(kept):
                    window = graph.call_function(ops._without_base.default, (), {"view": kept})
                nodes.substitute(graph.output_node(), {kept: describe(window, kept, elements=0)})


def _is_whole_slice(node: fx.Node) -> bool:
    if node.target is not aten.slice.Tensor or any(user.op == "output" for user in node.users):
        return False
    _, _, start, end, step = nodes.arguments(node).values()
    return start in (None, 0) and end in (None, sys.maxsize) and step == 1


def _link_writes(graph: fx.Graph) -> None:
    """What reads an input after a write to all of it reads that write's result. `x[:, :, i] = y` slices first."""
    for node in filter(_is_whole_slice, list(graph.nodes)):
        nodes.replace(node, nodes.first_input(node))
    for write in graph.nodes:
        if nodes.written(write) and has_plain_form(write):
            for user in [each for each in nodes.readers(nodes.first_input(write)) if each > write]:
                nodes.substitute(user, {nodes.first_input(write): write})


def _chain_of_writes(given: fx.Node) -> list[fx.Node] | None:
    """The input and each write to it. None unless each takes the whole of the one before, and no view leaves."""
    group = aliases.group_of(given)
    chain = [given, *aliases.writers(group)]
    for before, write in itertools.pairwise(chain):
        views = set(aliases.descendants(before)) - set(aliases.descendants(write))
        is_read_later = any(user > write for view in views for user in nodes.readers(view))
        if nodes.written(write) != [before] or not has_plain_form(write) or is_read_later:
            return None
    leaves_as_a_view = any(user.op == "output" for node in set(group) - set(chain) for user in node.users)
    return None if leaves_as_a_view else chain


def deferrable_writes(graph: fx.Graph) -> list[str]:
    """The inputs that a graph writes to, if one of them is a static cache and `defer_writes` can take them all."""
    if not any(map(writes_slices, graph.nodes)):
        return []
    _link_writes(graph := nodes.copy_of(graph))
    inputs = [node for node in graph.find_nodes(op="placeholder") if nodes.dtype(node)]
    if not any(writes_slices(user) for node in inputs for user in node.users):
        return []
    chains = [_chain_of_writes(node) for node in inputs if aliases.writers(aliases.group_of(node))]
    return [chain[0].name for chain in chains if chain] if all(chains) else []


def defer_writes(graph: fx.Graph, names: list[str]) -> None:
    """The graph returns the new values of these inputs after its own results, and its caller copies them there.

    That is right only for a call in which they share no memory with another input.
    """
    _link_writes(graph)
    end, inputs = graph.output_node(), {node.name: node for node in graph.find_nodes(op="placeholder")}
    for given in map(inputs.__getitem__, names):
        writes = aliases.writers(aliases.group_of(given))
        copy = nodes.add(writes[0], aten.clone.default, given)
        nodes.substitute(writes[0], {given: describe(copy, given)})
        facts(writes[-1]).varies = False  # as a result of the graph, it runs anyway
        nodes.substitute(end, dict.fromkeys(writes, given))
        end.args = ([*end.args[0], writes[-1]],)  # type: ignore[misc]


def mark_overwrites(graph: fx.Graph, names: list[str]) -> None:
    """Of a finished graph whose writes were deferred. The engine then makes the new value where it belongs."""
    inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
    new_values = nodes.among(graph.output_node().args)
    for name, value in zip(reversed(names), reversed(new_values), strict=False):
        readers = [each for each in nodes.readers(inputs[name]) if each.op != "output"]
        if len(readers) == 1 and engine.kind(update := readers[0]) == "index_copy" and _only_way_out(update) is value:
            facts(update).overwrites = engine.source(update) is inputs[name] and new_values.count(value) == 1
