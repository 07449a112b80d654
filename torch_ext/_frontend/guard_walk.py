"""Hands the guards on whole branches of a model to `bindings/guard_walk.h`, which checks them faster than Python."""

import enum
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_ext._frontend.guard_scope import compiled
from torch_ext._frontend.guard_steps import IDENTITY, KEY_ORDER, LENGTH, TYPE, VALUE
from torch_ext._library import native

FEWEST_STEPS, DEEPEST = 8, 255


class BoundStep(NamedTuple):
    """A step, with the source of the value that `is` or `equals` holds its expression to."""

    depth: int
    kind: str
    code: str
    expected: str = ""

    def failure(self) -> str:
        if self.kind == "true":
            return f"not ({self.code})"
        return f"{self.code} {'is not' if self.kind == 'is' else '!='} {self.expected}"

    def line(self, index: int) -> str:
        if self.kind in ("go", "do", "once"):
            return {"go": f"v{self.depth} = {self.code}", "do": self.code, "once": ""}[self.kind]
        return f"if {self.failure()}: return {index}"


class _Native(enum.IntEnum):
    """As `GuardStep`."""

    ATTRIBUTE, ITEM, REACH_BY_CALL, TYPE, IDENTITY, EQUALITY, LENGTH, KEYS, LACK, CALL, NONE = range(11)


_COMPARISONS = {
    TYPE: _Native.TYPE,
    IDENTITY: _Native.IDENTITY,
    VALUE: _Native.EQUALITY,
    LENGTH: _Native.LENGTH,
    KEY_ORDER: _Native.KEYS,
}


@functools.lru_cache(maxsize=4096)
def _native_form(step: BoundStep) -> tuple[_Native, str]:
    """With the source of its operand."""
    depth, kind, code, expected = step
    if kind == "go":
        if attribute := re.fullmatch(r"v\d+\.(\w+)", code):
            return _Native.ATTRIBUTE, repr(attribute[1])
        if item := re.fullmatch(r"v\d+\[(-?\d+|'[\w. -]*')\]", code):
            return _Native.ITEM, item[1]
        return _Native.REACH_BY_CALL, f"lambda v{depth - 1}, L: {code}"
    if kind == "once":
        return _Native.NONE, "None"
    if comparison := _COMPARISONS.get((kind, code.replace(f"v{depth}", "{}"))):
        return comparison, expected
    if kind == "true" and (lack := re.fullmatch(r"('\w+') not in v\d+\.__dict__", code)):
        return _Native.LACK, lack[1]
    return _Native.CALL, f"lambda v{depth}, L: ({step.failure()})"


def _end_of_branch(steps: list[BoundStep], start: int) -> int:
    depth, later = steps[start].depth, range(start + 1, len(steps))
    return next((at for at in later if steps[at].depth < depth + (steps[at].kind == "go")), len(steps))


def lines_of(steps: list[BoundStep], scope: dict[str, Any]) -> Iterator[str]:
    """One for each step. A native walk takes the first line of its branch, and joins `scope`."""
    start = 0
    while start < len(steps):
        above = steps[start].depth - 1
        branch = steps[start : _end_of_branch(steps, start)] if steps[start].kind == "go" and above >= 0 else []
        if len(branch) < FEWEST_STEPS or any(step.kind == "do" or step.depth > DEEPEST for step in branch):
            yield steps[start].line(start)
            start += 1
            continue
        codes, operands = bytearray(), []
        for step in branch:
            kind, source = _native_form(step)
            codes.extend((kind, step.depth - above))
            operands.append(eval(compiled(source), scope))
        scope[f"walk_{start}"] = functools.partial(native.walk_guards, bytes(codes), tuple(operands), [])
        yield f"if (at := walk_{start}(v{above}, L)) is not None: return {start} + at"
        yield from [""] * (len(branch) - 1)
        start += len(branch)
