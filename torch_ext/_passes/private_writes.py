"""Undoes the writes into a slice that `isolate` pinned, where only the slice is ever read again.

`undo_writes` leaves these, since a slice has gaps that a later `view` could notice. By now each reader is fenced off,
and takes any layout.
"""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import aliases, nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine
from torch_ext._lowering.activations import ACTIVATIONS, ARITHMETIC
from torch_ext._passes.isolate import depends_on_layout, own
from torch_ext._passes.writes import has_plain_form, plain_form

aten = torch.ops.aten


def _is_steady_float(operand: Any) -> bool:
    """No later write changes it, and it promotes nothing."""
    may_change = isinstance(operand, fx.Node) and facts(operand).pinned and not facts(operand).fence
    return engine.is_supported(operand, torch.float32) and not may_change


def _is_plain_write(node: fx.Node) -> bool:
    if not nodes.written(node) or not has_plain_form(node):
        return False
    _, *operands = (each for each in node.kwargs.values() if isinstance(each, Tensor | fx.Node))
    return plain_form(node.target) in (*ARITHMETIC, *ACTIVATIONS) and all(map(_is_steady_float, operands))


def _undo(owner: fx.Node) -> None:
    group = aliases.descendants(owner)
    fences = [node for node in group if facts(node).fence]
    _, *steps = chain = [node for node in group if node not in fences]
    is_chain = all(nodes.readers(node) == [step] for node, step in zip(chain, steps, strict=False))
    if not is_chain or not all(step.target is aten.slice.Tensor or _is_plain_write(step) for step in steps):
        return
    if any(user.op == "output" or depends_on_layout(user) for node in group for user in node.users):
        return
    for step in steps:
        step.target = plain_form(step.target) if nodes.written(step) else step.target
        facts(step).pinned, facts(step).left = False, ""
    for node in (*fences, owner):
        nodes.replace(node, nodes.first_input(node))


def undo_private_writes(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=own):
        if facts(node).written and node.all_input_nodes and engine.is_float(node.args[0]):
            _undo(node)
