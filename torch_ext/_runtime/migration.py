"""Loads a `state_dict` of format version 1 whose graph held other constants than today's.

A graph that now follows a size computes in each call what it used to store, such as a grid of coordinates. Names
that collide end in the count of the buffers before them, so those after such a constant have changed too.
"""

import difflib
import re
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, fx

from torch_ext._passes import nodes

LEARNED = re.compile(r"_(weight|bias|scale|shift|ranges?|running_mean|running_var)$")


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _matches(old: dict[str, Tensor], new: dict[str, Tensor], kind: Callable[[str, Tensor], Any]) -> dict[str, str]:
    old_names, new_names = list(old), list(new)
    old_kinds, new_kinds = ([kind(*item) for item in table.items()] for table in (old, new))
    blocks = difflib.SequenceMatcher(None, old_kinds, new_kinds, autojunk=False).get_matching_blocks()
    return {old_names[a + i]: new_names[b + i] for a, b, count in blocks for i in range(count)}


def rename_version_1(state: dict[str, Any], prefix: str, buffers: dict[str, Tensor], literals: Collection[str]) -> bool:
    """False, with no change, unless every buffer but the literals finds its value, and no layer is left over."""
    old = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if old.keys() == buffers.keys() or not all(isinstance(value, Tensor) for value in old.values()):
        return True
    renamed = _matches(old, buffers, lambda name, value: (_stem(name), value.shape, value.dtype))
    # A token that was stored as expanded to a batch of one is now named after the `expand`.
    unused = {name: value for name, value in old.items() if name not in renamed}
    unset = {name: value for name, value in buffers.items() if name not in {*renamed.values(), *literals}}
    renamed |= _matches(unused, unset, lambda name, x: (_stem(name).rpartition("_")[0], x.squeeze().shape, x.dtype))
    missing = buffers.keys() - renamed.values()
    if not missing <= set(literals) or any(LEARNED.search(_stem(name)) for name in old.keys() - renamed.keys()):
        return False
    for name in old:
        del state[prefix + name]
    state.update({prefix + new: old[name].reshape(buffers[new].shape) for name, new in renamed.items()})
    state.update({prefix + name: buffers[name] for name in missing})
    return True


def multiplies_for_each_sample(graph: fx.Graph) -> bool:
    """True if a layer sees nothing of the inputs but a size, as a decoder's first one does of its learnt queries.

    Where format version 1 fixed the batch, it stored that layer's result instead of its weights.
    """
    varying, sized = set(graph.find_nodes(op="placeholder")), set[fx.Node]()
    for node in graph.nodes:
        sources = node.all_input_nodes
        if nodes.is_size_query(node):
            sized.update([node] if node.kwargs.get("dim") == 0 else [])
            varying.update([] if node in sized else [node])
        elif not varying.isdisjoint(sources):
            varying.add(node)
        elif not sized.isdisjoint(sources):
            sized.add(node)
    # Version 2 did not count an einsum here, and the keys of its state_dicts depend on the answer.
    return any(node.meta.get("multiply_adds") and nodes.label(node) != "einsum" for node in sized if nodes.packet(node))
