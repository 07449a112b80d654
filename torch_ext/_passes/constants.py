"""Computes whatever depends only on parameters. From here on, constants are plain values among the arguments."""

from typing import Any

from torch import Tensor, fx

from torch_ext._fx import aliases, nodes
from torch_ext._fx.facts import facts


def _is_foldable(node: fx.Node, values: dict[fx.Node, Any]) -> bool:
    if node.op != "call_function":
        return node.op == "get_attr"
    must_run = facts(node).pinned or nodes.varies(node)
    return not must_run and all(source in values for source in node.all_input_nodes)


def fold_constants(graph: fx.Graph) -> None:
    values: dict[fx.Node, Any] = {}
    dying, folded = nodes.last_reads(graph), []
    for node in graph.nodes:
        if _is_foldable(node, values):
            value = nodes.run(node, values)
            values[node] = value.detach() if isinstance(value, Tensor) and node.op != "get_attr" else value
            folded.append(node)
            if any(facts(source).learned for source in node.all_input_nodes):
                for holder in (node, *(aliases.group_of(node) if nodes.written(node) else ())):
                    facts(holder).learned = True
        else:
            known = {source: values[source] for source in node.all_input_nodes if source in values}
            changing = [source for source in known if (facts(source).last_write or source) > node]
            known |= {source: known[source].clone() for source in changing}
            nodes.substitute(node, known)
            facts(node).literals += tuple(value for source, value in known.items() if not facts(source).learned)
        for source in dying[node]:
            values.pop(source, None)
    for node in reversed(folded):
        graph.erase_node(node)
