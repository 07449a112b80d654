"""Replaces each stretch of our layers with one call of the engine. PyTorch's nodes run between those calls."""

import operator
import re
from typing import Any

from torch import Tensor, fx

from torch_ext._library import ops
from torch_ext._passes import nodes
from torch_ext._passes.certainty import has_sure_dtype
from torch_ext._passes.isolate import is_contiguous
from torch_ext._passes.precision import ROUNDABLE_STEPS
from torch_ext._passes.steps import HEADER, VALUES, VIEWS, Step, engine_step, spelt, step_of

Stretch = dict[fx.Node, Step]


def _belongs(node: fx.Node, step: Step, stretch: Stretch) -> bool:
    """On their own, views are free in PyTorch, and the pooling operator takes any layout and more dtypes."""
    source = nodes.first_input(node)
    if node.target is engine_step:
        return True
    if step[0] == "max_pool":
        return source in stretch or (source.meta.get("channels_last", False) and has_sure_dtype(source))
    return step[0] not in VIEWS or source in stretch


def _find_stretches(graph: fx.Graph) -> list[tuple[Stretch, fx.Node]]:
    """Each with the first node that needs one of its results. Any layer may wait that long, as `isolate` ensures."""
    found: list[tuple[Stretch, fx.Node]] = []
    stretch: Stretch = {}
    for node in graph.nodes:
        if (step := step_of(node)) is not None and _belongs(node, step, stretch):
            stretch[node] = step
        elif any(source in stretch for source in node.all_input_nodes):
            found.append((stretch, node))
            stretch = {}
    return found


def _wants_planes(value: fx.Node, stretch: Stretch) -> bool:
    readers = [reader for reader in nodes.readers(value) if reader not in stretch]
    return bool(readers) and all(is_contiguous(reader) for reader in readers)


def _program(stretch: Stretch, inputs: list[Any], outputs: list[fx.Node]) -> tuple[str, list[Tensor]]:
    values = {node: index for index, node in enumerate([*inputs, *stretch])}
    weights: dict[Tensor, int] = {}
    lines = [HEADER, *["input"] * len(inputs)]
    for node, (kind, fields) in stretch.items():
        name = re.sub(r"[^\w.]", "_", node.meta.get("layer") or "", flags=re.ASCII)
        rounds = {"int16": [1]} if kind in ROUNDABLE_STEPS and node.meta.get("int16") else {}
        lines.append(spelt((kind, ({"name": [name]} if name else {}) | fields | rounds), values, weights))
    lines += [f"output inputs={values[node]} planar={int(_wants_planes(node, stretch))}" for node in outputs]
    return "\n".join(lines), list(weights)


def _replace(stretch: Stretch, before: fx.Node) -> None:
    graph = before.graph
    views_after: list[fx.Node] = []  # an output that is a view would be a copy
    for node in reversed(list(stretch)):
        if stretch[node][0] in VIEWS and not any(user in stretch for user in node.users):
            views_after.insert(0, node)
            del stretch[node]
    stretch = {node: step_of(node) or step for node, step in stretch.items()}  # earlier stretches have new nodes
    sources = [source for _, fields in stretch.values() for name in VALUES for source in fields.get(name, ())]
    inputs = [source for source in dict.fromkeys(sources) if source not in stretch]
    outputs = [node for node in stretch if any(user not in stretch for user in node.users)]
    text, weights = _program(stretch, inputs, outputs)
    with graph.inserting_before(before):
        call = graph.call_function(
            ops.run_program.default, (), {"program": text, "inputs": inputs, "weights": weights or None}
        )
        for index, output in enumerate(outputs):
            result = graph.call_function(operator.getitem, (call, index))
            result.meta = dict(output.meta)
            output.replace_all_uses_with(result, delete_user_cb=lambda user: user not in stretch)
    for view in views_after:
        before.prepend(view)
    for node in reversed(stretch):
        graph.erase_node(node)


def with_programs(graph: fx.Graph) -> fx.Graph:
    """Changes the graph, and returns it."""
    for node in reversed(list(graph.nodes)):  # a size that is asked early would end a stretch early
        if node.op == "call_function" and node.users and node.meta.get("type") is int and not node.meta.get("pinned"):
            min(node.users).prepend(node)
    for stretch, before in _find_stretches(graph):
        _replace(stretch, before)
    return graph
