"""Cuts out of a finished graph the inputs of programs that depend only on sizes and constants, for a Memo to keep.

A program neither changes nor returns its inputs, so no kept tensor can reach the caller.
"""

import operator
from typing import Any

import torch
from torch import fx

from torch_ext._fx import aliases, nodes
from torch_ext._fx.facts import facts
from torch_ext._library import ops
from torch_ext._passes.isolate import own
from torch_ext._runtime.buffers import Buffer
from torch_ext._torch_compat import pytree


def recall(*sizes: Any, recipe: fx.Graph) -> Any:
    """The target of a node whose value that graph makes from these numbers."""
    raise NotImplementedError("only generated source can run this")


def _is_number(node: fx.Node) -> bool:
    is_arithmetic = nodes.packet(node) is None and node.target not in (own, operator.getitem)
    return facts(node).python_type is int or (node.op == "call_function" and is_arithmetic) or nodes.is_size_query(node)


def _is_repeatable(node: fx.Node) -> bool:
    constants = [each for each in pytree.tree_leaves((node.args, dict(node.kwargs))) if isinstance(each, Buffer)]
    is_known = getattr(node.target, "namespace", None) in ("aten", "torch_ext") or node.target in (
        own,
        operator.getitem,
    )
    is_random = nodes.has_tag(node, torch.Tag.nondeterministic_seeded)
    return is_known and not is_random and all(each.is_dense for each in constants)


def _sized(graph: fx.Graph, writers: dict[fx.Node, list[fx.Node]]) -> set[fx.Node]:
    """The tensors that no input's values affect, and the questions about their sizes."""
    found = {node for node in graph.nodes if node.op == "call_function" and _is_repeatable(node)}
    count = -1
    while count != len(found):
        count = len(found)
        for node in filter(found.__contains__, graph.nodes):
            sources = [each for each in node.all_input_nodes if not _is_number(each)]
            if not found.issuperset([*sources, *writers.get(node, ())]):
                found.remove(node)
    return found


def _needed(values: list[fx.Node], sized: set[fx.Node], writers: dict[fx.Node, list[fx.Node]]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    while values:
        if (node := values.pop()) in sized and node not in found:
            found.add(node)
            values += [*node.all_input_nodes, *writers.get(node, ())]
    return found


def _recipe(value: fx.Node, needed: set[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
    sizes = sorted({source for node in needed for source in node.all_input_nodes} - needed)
    recipe = fx.Graph()
    copies = {size: recipe.placeholder(size.name) for size in sizes}
    for node in sorted(needed):
        copies[node] = nodes.copy_into(recipe, node, copies.__getitem__)
    recipe.output([copies[value]])
    return recipe, sizes


def with_recalls(finished: fx.Graph) -> fx.Graph:
    """A copy."""
    graph = nodes.copy_of(finished)
    writers = {node: found for group in aliases.groups(graph) if (found := aliases.writers(group)) for node in group}
    sized = _sized(graph, writers)
    readers = {node: sorted(set(node.users) - sized) for node in sorted(sized)}
    wanted, stay = {}, [node for node in sized if not node.users and node not in writers]
    for node, users in readers.items():
        if not users:
            continue
        needed = _needed([node], sized, writers)
        is_safe = nodes.is_size_query(node) or all(user.target is ops.run_program.default for user in users)
        if is_safe and max(needed) < users[0] and not all(map(aliases.parents, needed)):
            wanted[node] = needed
        else:
            stay.append(node)
    staying = _needed(stay, sized, writers)
    wanted = {node: needed for node, needed in wanted.items() if node not in staying}
    recipes = {node: _recipe(node, needed) for node, needed in wanted.items()}
    recalled = {}
    for node, (recipe, sizes) in recipes.items():
        with graph.inserting_before(readers[node][0]):
            recalled[node] = graph.call_function(recall, tuple(sizes), {"recipe": recipe})  # type: ignore[dict-item]
        for user in readers[node]:
            user.replace_input_with(node, recalled[node])
    for node in sorted(sized - staying, reverse=True):
        graph.erase_node(node)
    return graph
