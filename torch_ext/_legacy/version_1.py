"""What sets format version 1 apart: other rules for int8, and graphs that held other constants.

A graph that now follows a size computes in each call what it used to store, such as a grid of coordinates. Names
that collide end in the count of the buffers before them, so those after such a constant have changed too.
"""

import dataclasses
import difflib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine
from torch_ext._passes.constants import fold_constants
from torch_ext._quantization.layers import layers_of
from torch_ext._quantization.observers import Summary
from torch_ext._quantization.plan import Int8Plan, affine_operands
from torch_ext._quantization.recipe import mark_kept
from torch_ext._quantization.rewrite import Int8Rewriter
from torch_ext._runtime.checks import InputChecks

LEARNED = re.compile(r"_(weight|bias|scale|shift|ranges?|running_mean|running_var)$")


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _matches(old: dict[str, Tensor], new: dict[str, Tensor], kind: Callable[[str, Tensor], Any]) -> dict[str, str]:
    old_names, new_names = list(old), list(new)
    old_kinds, new_kinds = ([kind(*item) for item in table.items()] for table in (old, new))
    blocks = difflib.SequenceMatcher(None, old_kinds, new_kinds, autojunk=False).get_matching_blocks()
    return {old_names[a + i]: new_names[b + i] for a, b, count in blocks for i in range(count)}


def renamed(old: dict[str, Any], buffers: dict[str, Tensor], literals: Collection[str]) -> dict[str, Tensor] | None:
    """A value for each buffer. None unless all but the literals find theirs, and no layer is left over."""
    if old.keys() == buffers.keys():
        return old if all(getattr(old[name], "shape", None) == x.shape for name, x in buffers.items()) else None
    names = _matches(old, buffers, lambda name, value: (_stem(name), value.shape, value.dtype))
    # A token that was stored as expanded to a batch of one is now named after the `expand`.
    unused = {name: value for name, value in old.items() if name not in names}
    unset = {name: value for name, value in buffers.items() if name not in {*names.values(), *literals}}
    names |= _matches(unused, unset, lambda name, x: (_stem(name).rpartition("_")[0], x.squeeze().shape, x.dtype))
    missing = buffers.keys() - names.values()
    if not missing <= set(literals) or any(LEARNED.search(_stem(name)) for name in old.keys() - names.keys()):
        return None
    return {new: old[name].reshape(buffers[new].shape) for name, new in names.items()} | {
        name: buffers[name] for name in missing
    }


def with_free_and_fixed_batch(folded: fx.Graph, checks: InputChecks) -> Iterator[tuple[fx.Graph, InputChecks]]:
    """Where a batch of one was fixed, a layer that saw only its size was stored as its result."""
    yield folded, checks
    graph = nodes.copy_of(folded)
    firsts = [nodes.shape(node)[:1] for node in graph.find_nodes(op="placeholder")]
    ones = {size: 1 for sizes in firsts for size in sizes if not nodes.is_fixed(size)}

    def fixed(size: Any) -> Any:
        size = size if nodes.is_fixed(size) else size.subs(ones)
        return int(size) if size is not None and nodes.is_fixed(size) else size

    for node in list(graph.nodes):
        facts(node).shape, facts(node).expression = tuple(map(fixed, nodes.shape(node))), fixed(facts(node).expression)
        if isinstance(facts(node).expression, int):
            nodes.replace(node, facts(node).expression)
    fold_constants(graph)
    sizes = [[1, *each[1:]] if each[:1] == [-1] else each for each in checks.sizes]
    yield graph, dataclasses.replace(checks, sizes=sizes, description=f"{checks.description}, with a batch of 1")


class _Plan(Int8Plan):
    is_calibrated = False

    def _exact(self) -> set[fx.Node]:
        return set()

    def _blends(self, node: Any) -> bool:
        return engine.kind(node) == "avg_pool"

    def _reads_uint8(self, node: fx.Node) -> bool:
        return any(operand in self.scale_of for operand in affine_operands(node))

    def adds_uint8(self, node: fx.Node, makes_uint8: bool) -> bool:
        return super().adds_uint8(node, True)


def int8_graph(graph: fx.Graph, path: str, kept: list[str]) -> fx.Graph:
    mark_kept(graph, path, kept)
    layers = [each.node for each in layers_of(graph) if not each.is_transposed and not facts(each.node).kept]
    return Int8Rewriter(_Plan(graph, layers), lambda _: Summary()).run()
