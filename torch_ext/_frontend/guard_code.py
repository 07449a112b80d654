"""Turns the steps of a capture's guards into one function, which holds the model to the objects that it has now."""

import copy
import math
import re
import weakref
from collections.abc import Callable, Iterator
from operator import methodcaller
from types import CodeType, ModuleType
from typing import Any

from torch_ext._frontend.guard_scope import compiled, scope_of, value_of
from torch_ext._frontend.guard_steps import Step, spelled_out
from torch_ext._frontend.guard_walk import BoundStep, lines_of

_FIRST_LINE = 4  # of the function's source, at which its steps begin


def observations(steps: list[Step], local_names: dict[str, Any], global_names: dict[str, Any]) -> Iterator[Any]:
    """One for each step. It raises whatever a model of another structure makes it raise."""
    scope = scope_of(local_names, global_names)
    for depth, kind, code in steps:
        value = eval(compiled(code, "exec" if kind == "do" else "eval"), scope)
        if kind == "go":
            scope[f"v{depth}"] = value
        yield None if kind == "go" else value


def _defies_equality(value: Any) -> bool:
    """NaN differs from itself, and 0.0 equals -0.0."""
    return isinstance(value, float) and (value == 0 or math.isnan(value))


class Guards:
    """`check(L)` gives None if they hold, and otherwise the index of a step that failed."""

    def __init__(self, steps: list[Step], observed: list[Any], global_names: dict[str, Any]) -> None:
        self.steps, self._scope = steps, scope_of({}, global_names)
        self._compile([self._bound(step, value) for step, value in zip(steps, observed, strict=True)])

    def _compile(self, bound: list[BoundStep]) -> None:
        handler = f" except Exception as error: return error.__traceback__.tb_lineno - {_FIRST_LINE}"
        scope = dict(self._scope)  # a renamed copy has walks of its own
        body = (f"  {line}" for line in lines_of(bound, scope))
        source = "\n".join(["def check(L):", " inputs = set()", " try:", *body, handler])
        exec(compile(source, "<guards>", "exec"), scope)
        self._bound_steps = bound
        self.check: Callable[[dict[str, Any]], int | None] = scope.pop("check")

    def changed_name(self, call: dict[str, Any]) -> tuple[str, str] | None:
        """What a string was and what it is, if that is what the call fails on."""
        index = self.check(call) or 0
        depth, _, code, expected = self._bound_steps[index]
        if code != f"v{depth}" or not (old := re.fullmatch(r"'([\w.-]+)'", expected)):
            return None
        *_, new = observations(self.steps[: index + 1], call, self._scope["G"])
        return (old[1], new) if type(new) is str and re.fullmatch(r"[\w.-]+", new) else None

    def renamed(self, old: str, new: str, call: dict[str, Any]) -> "Guards | None":
        """With another string in the place of one. None unless they hold, and lead to weights of the same kinds."""
        result, rename = copy.copy(self), methodcaller("replace", repr(old), repr(new))
        result.steps = [step._replace(code=rename(step.code)) for step in self.steps]
        result._compile([x._replace(code=rename(x.code), expected=rename(x.expected)) for x in self._bound_steps])
        if result.check(call) is not None:
            return None
        walks = (observations(each.steps, call, self._scope["G"]) for each in (self, result))
        try:
            is_alike = all(step.kind != "once" or a == b for step, a, b in zip(self.steps, *walks, strict=True))
        except (LookupError, AttributeError):  # the old name's submodules are gone
            return None
        return result if is_alike else None

    def _name_of(self, value: Any) -> str:
        self._scope[name := f"constant_{id(value)}"] = value
        return name

    def _bound(self, step: Step, value: Any) -> BoundStep:
        if step.kind == "is":
            return self._bound_to_object(step, value)
        if step.kind != "equals":
            return BoundStep(*step)
        if _defies_equality(value):
            return BoundStep(step.depth, step.kind, f"repr({step.code})", repr(repr(value)))
        kept = copy.copy(value) if type(value) in (list, set, dict) else value
        return BoundStep(*step, repr(value) if type(value) in (int, str) else self._name_of(kept))

    def _bound_to_object(self, step: Step, value: Any) -> BoundStep:
        """An object that could hold the model, or its weights, is not kept alive."""
        if value is None or type(value) is bool:
            return BoundStep(*step, str(value))
        if isinstance(value, type | ModuleType | CodeType) or not type(value).__weakrefoffset__:
            return BoundStep(*step, self._name_of(value))
        is_same = f"(kept := {self._name_of(weakref.ref(value))}()) is not None and {step.code} is kept"
        return BoundStep(step.depth, "true", is_same)

    def subject(self, index: int) -> str:
        """What a step checks, as the model's author would write it."""
        *_, code = spelled_out(self.steps[: index + 1])
        return _in_plain_words(code)

    def expectations(self) -> Iterator[tuple[str, Any]]:
        """Each expression of the call's arguments that is held to a value, and that value."""
        for step, code in zip(self._bound_steps, spelled_out(self.steps), strict=True):
            if step.expected and "args']" in code:
                yield code, value_of(step.expected, self._scope)


def _in_plain_words(code: str) -> str:
    for pattern, words in {
        r"^process_state.*": "the grad mode, or another setting of the process",
        r"^len\(inputs\).*": "which arguments are the same tensor",
        r"strides_of\(([^()]*)\)": r"\1.stride()",
        r"^tensor_kind\((.*)\)$": r"the dtype, rank or requires_grad of \1",
        r"^(?:len|set|list)\(L\['kwargs'\]\)$": "which keyword arguments are given",
        r"\.__dict__\['(\w+)'\]": r".\1",
        r"\._(?:modules|parameters|buffers)\['(\w+)'\]": r".\1",
        r"L\['kwargs'\]\['(\w+)'\]": r"\1",
        r"L\['(\w+)'\]": r"\1",
        r"G\['__import_(\w+)'\]": r"\1",
        r"_dot_": ".",
    }.items():
        code = re.sub(pattern, words, code)
    return code
