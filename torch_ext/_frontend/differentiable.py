"""Tells whether a graph can be given its gradient by running it again in PyTorch."""

from typing import Any

import torch
from torch import fx

from torch_ext._fx import aliases, nodes
from torch_ext._fx.errors import NotCapturable


def why_not_repeatable(graph: fx.Graph) -> str | None:
    if any(map(nodes.draws, graph.nodes)):
        return "it draws random numbers"
    if any(map(nodes.is_custom, graph.nodes)):
        return "it calls a custom operator"
    if any(aliases.writers(aliases.group_of(node)) for node in graph.find_nodes(op="placeholder")):
        return "it writes to an input or a buffer"
    return None


def _why_outputs_are_linked(graph: fx.Graph, differentiable: list[bool]) -> str | None:
    """Autograd would see all outputs as made at once, with no path from one to another."""
    results: Any = graph.output_node().args[0]
    groups = {node: group for group in aliases.groups(graph) for node in group}
    outputs = [node for node, varies in zip(results, differentiable, strict=True) if varies]
    others = [node for node, varies in zip(results, differentiable, strict=True) if not varies and node in groups]
    for position, output in enumerate(outputs):
        if any(node.op == "placeholder" for node in groups[output]):
            return "it returns a view of an input"
        behind, pending = set[fx.Node](), [output]
        while pending:
            if (node := pending.pop()) not in behind:
                behind.add(node)
                pending += [*node.all_input_nodes, *groups[node], *aliases.writers(groups[node])]
        if not behind.isdisjoint(outputs[:position] + outputs[position + 1 :]) or set(others) & set(groups[output]):
            return "one of its outputs is computed from another"
    return None


def needs_gradient(values: Any) -> list[bool]:
    return [getattr(each, "requires_grad", False) for each in values]


def check_gradient(graph: fx.Graph, differentiable: list[bool], final_grad_mode: bool | None) -> None:
    """Raises NotCapturable if only PyTorch can give the whole gradient."""
    if not any(differentiable):
        return
    if not torch.is_grad_enabled():
        if final_grad_mode is not None:
            raise NotCapturable("it turns gradients on")
    elif (obstacle := why_not_repeatable(graph) or _why_outputs_are_linked(graph, differentiable)) or (
        final_grad_mode is False
    ):
        raise NotCapturable(f"gradients are on, and {obstacle or 'it turns them off'}; use torch.no_grad()")
