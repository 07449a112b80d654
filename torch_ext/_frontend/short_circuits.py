"""Finds the questions about sizes that need no guard, because the `and` that they begin is false either way.

transformers has `length > 1 and mask is None and is_causal` in each attention, which would set one token apart.
"""

import itertools
from typing import Any

from torch_ext import _torch_compat as compat

_JUMPS_IF_FALSE = ("JUMP_IF_FALSE_OR_POP", "POP_JUMP_IF_FALSE", "POP_JUMP_FORWARD_IF_FALSE")
_CHANGE_NOTHING = ("COPY", "TO_BOOL", "POP_TOP", "NOT_TAKEN", "NOP")  # of what such a chain has just computed
_LOAD_CONSTANT = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")
_A_TENSOR, _UNKNOWN = object(), object()


def _value_of(variable: Any) -> Any:
    if isinstance(variable, compat.ConstantVariable):
        return variable.as_python_constant()
    return _A_TENSOR if isinstance(variable, compat.TensorVariable) else _UNKNOWN


def _operand(steps: list[Any], variables: dict[str, Any]) -> Any:
    """The value of `name`, `name is None` or `name is not None`."""
    names = [step.opname.removesuffix("_BORROW").removesuffix("_CHECK") for step in steps]
    value = _value_of(variables.get(steps[0].argval)) if names[:1] == ["LOAD_FAST"] else _UNKNOWN
    if value is not _UNKNOWN and names[2:] == ["IS_OP"] and names[1] in _LOAD_CONSTANT and steps[1].argval is None:
        return (value is None) != bool(steps[2].argval)
    return value if len(steps) == 1 else _UNKNOWN


def ends_false_anyway() -> bool:
    """Of the comparison that Dynamo is about to branch on, if it is."""
    if (frame := compat.traced_frame()) is None or (jump := frame.current_instruction).opname not in _JUMPS_IF_FALSE:
        return False
    place = frame.indexof[jump]
    names = [step.opname for step in reversed(frame.instructions[:place])]
    before = list(itertools.takewhile(_CHANGE_NOTHING.__contains__, names))
    if names[len(before)] != "COMPARE_OP":
        return False
    keeps_value = jump.opname.endswith("OR_POP") or "COPY" in before
    steps: list[Any] = []
    for step in frame.instructions[place + 1 :]:
        is_end = step is jump.target and keeps_value
        if is_end or (step.opname == jump.opname and step.target is jump.target):
            value, steps = _operand(steps, frame.symbolic_locals) if steps else _UNKNOWN, []
            if value is not True or is_end:
                return value is False
        elif steps and step.opname == "POP_TOP":
            return False
        elif step.opname not in _CHANGE_NOTHING:
            steps.append(step)
    return False
