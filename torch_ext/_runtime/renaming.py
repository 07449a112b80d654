"""Reuses a capture where a model only picks other submodules by name, as it does for another PEFT adapter.

The name is replaced in the guards and in the bytecode. No traced code may mention either name, every guard must then
hold, and Dynamo's graph must give the model's own result for this call.
"""

import copy
import dataclasses
import re
from collections.abc import Callable
from typing import Any

from torch_ext._frontend.dynamo_capture import Capture
from torch_ext._frontend.guard_code import Guards
from torch_ext._frontend.observe import agree
from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._fx.layouts import tensors_in


def _with_name(found: Capture, old: str, new: str) -> Capture:
    constants = tuple(new if type(each) is str and each == old else each for each in found.bytecode.co_consts)
    graph = nodes.copy_of(found.traced.graph)
    for node in graph.nodes:
        facts(node).layer = re.sub(rf"(?<![^.]){re.escape(old)}(?![^.])", lambda _: new, facts(node).layer)
    traced = dataclasses.replace(found.traced, graph=graph)
    return dataclasses.replace(found, bytecode=found.bytecode.replace(co_consts=constants), traced=traced)


def renamed(
    found: Capture, guards: Guards, call: dict[str, Any], in_pytorch: Callable[..., Any]
) -> tuple[Capture, Guards] | None:
    """`in_pytorch` takes the values of a call, and runs the model as if it were not optimized."""
    if found.literals is None or (names := guards.changed_name(call)) is None:
        return None
    if not found.literals.isdisjoint(names) or names[0] in found.bytecode.co_names:
        return None
    if (guards_now := guards.renamed(*names, call)) is None:
        return None
    candidate = _with_name(found, *names)
    try:
        actual, expected = (
            tensors_in(run(call["module"], *copy.deepcopy((call["args"], call["kwargs"])), call["with_hooks"]))
            for run in (candidate.function(candidate.traced.in_pytorch), in_pytorch)
        )
    except Exception:  # a new capture will meet it again, and say so
        return None
    return (candidate, guards_now) if actual and agree(actual, expected, 1e-6) else None
