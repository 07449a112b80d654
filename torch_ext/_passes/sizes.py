"""Computes the sizes that a model asks for from those of its inputs, so that no question has to wait for a layer."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts

aten = torch.ops.aten
OPERATIONS: dict[str, Any] = {
    **{"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv},
    **{"Mod": operator.mod, "PythonMod": operator.mod, "Max": torch.sym_max, "Min": torch.sym_min},
}


def compute_sizes_from_inputs(graph: fx.Graph) -> None:
    known: dict[Any, Any] = {}
    for node in graph.find_nodes(op="placeholder"):
        known |= {size: (node, dim) for dim, size in enumerate(nodes.shape(node)) if size not in known}
        if facts(node).expression is not None:
            known[facts(node).expression] = node

    def computed(expression: Any, before: fx.Node) -> Any:
        if nodes.is_fixed(expression):
            return int(expression) if isinstance(expression, int) or expression.is_Integer else known[None]
        if expression not in known:
            operation = OPERATIONS[type(expression).__name__]
            parts = [computed(part, before) for part in expression.args]
            known[expression] = functools.reduce(functools.partial(nodes.add_number, before, operation), parts)
        elif isinstance(known[expression], tuple):
            known[expression] = nodes.add_number(before, aten.sym_size.int, *known[expression])
        return known[expression]

    for node in list(graph.nodes):
        if (
            nodes.is_size_query(node)
            and facts(node).expression is not None
            and nodes.first_input(node).op != "placeholder"
            and nodes.has_sure_sizes(nodes.first_input(node))
        ):
            try:
                nodes.replace(node, computed(facts(node).expression, node))
            except KeyError:  # other arithmetic
                continue
    nodes.remove_unused(graph)
