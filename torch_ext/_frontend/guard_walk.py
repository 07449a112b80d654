"""Hands the guards on whole branches of a model to `bindings/guard_walk.h`, which checks them faster than Python."""

import functools
import re
from typing import Any

from torch_ext._frontend.guard_scope import compiled
from torch_ext._frontend.guard_steps import Step
from torch_ext._library import native

FEWEST_STEPS, DEEPEST = 8, 255
_CONSTANT = r"(constant_\d+|-?\d+|'[\w. -]*'|None|True|False)"
# In the order of `GuardStep`.
_FORMS = (
    r"v\d+ = v\d+\.(\w+)",
    rf"v\d+ = v\d+\[{_CONSTANT}\]",
    r"v\d+ = (.*)",
    rf"if type\(v\d+\) is not {_CONSTANT}",
    rf"if v\d+ is not {_CONSTANT}",
    rf"if v\d+ != {_CONSTANT}",
    r"if len\(v\d+\) != (\d+)",
    rf"if list\(v\d+\) != {_CONSTANT}",
    r"if not \(('\w+') not in v\d+\.__dict__\)",
    r"if (.*)",
    r"()",
)
_ATTRIBUTE, _REACH_BY_CALL, _CALL, _NONE = 0, 2, 9, 10


@functools.lru_cache(maxsize=4096)
def _parsed(line: str, depth: int) -> tuple[int, str]:
    """The kind of a step, and the source of its operand."""
    kind, text = next((n, found[1]) for n, form in enumerate(_FORMS) if (found := re.fullmatch(form, line)))
    sources = {
        _ATTRIBUTE: repr(text),
        _REACH_BY_CALL: f"lambda v{depth - 1}, L: {text}",
        _CALL: f"lambda v{depth}, L: ({text})",
        _NONE: "None",
    }
    return kind, sources.get(kind, text)


def _end_of_branch(steps: list[Step], start: int) -> int:
    depth, later = steps[start].depth, range(start + 1, len(steps))
    return next((at for at in later if steps[at].depth < depth + (steps[at].kind == "go")), len(steps))


def with_native_walks(steps: list[Step], lines: list[str], scope: dict[str, Any]) -> list[str]:
    """`lines` has one for each step, and so has the result. The walks join `scope`."""
    result = list[str]()
    while (start := len(result)) < len(steps):
        above = steps[start].depth - 1
        branch = steps[start : _end_of_branch(steps, start)] if steps[start].kind == "go" and above >= 0 else []
        if len(branch) < FEWEST_STEPS or any(step.kind == "do" or step.depth > DEEPEST for step in branch):
            result.append(lines[start])
            continue
        codes, operands = bytearray(), []
        for index, step in enumerate(branch, start):
            kind, source = _parsed(lines[index].removesuffix(f": return {index}"), step.depth)
            codes.extend((kind, step.depth - above))
            operands.append(eval(compiled(source), scope))
        scope[f"walk_{start}"] = functools.partial(native.walk_guards, bytes(codes), tuple(operands), [])
        result += [f"if (at := walk_{start}(v{above}, L)) is not None: return {start} + at", *[""] * (len(branch) - 1)]
    return result
