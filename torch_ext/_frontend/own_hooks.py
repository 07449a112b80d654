"""Finds the hooks that are part of a model's own `forward`, and so may be traced with it.

transformers collects hidden states that way. Such a hook reaches nothing but its arguments and a context variable,
which the model itself sets for the length of a call. Nobody outside the call can tell whether it ran.
"""

import builtins
import contextvars
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from torch_ext._frontend import bytecode
from torch_ext._frontend.copying import independent_copy, user_hooks
from torch_ext._frontend.observe import REPEATABLE, agree, run_example
from torch_ext._frontend.state import Snapshot

HARMLESS = (len, isinstance, tuple, list, dict, enumerate, range, Tensor)
REACH_FURTHER = ("STORE_GLOBAL", "STORE_DEREF", "IMPORT_NAME")


class _ReachesOut(Exception):
    """A hook may have an effect that outlasts the call."""


def _named_by(function: FunctionType) -> list[Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    if any(bytecode.operands(codes, opname) for opname in REACH_FURTHER):
        raise _ReachesOut
    scope = vars(builtins) | function.__globals__
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    closure = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    return [*defaults, *closure, *map(scope.get, bytecode.operands(codes, "LOAD_GLOBAL"))]


def _variables_of(hook: Any) -> set[ContextVar[Any]]:
    pending, seen, variables = [hook], set(), set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, ContextVar):
            variables.add(value)
        elif isinstance(value, FunctionType):
            pending += _named_by(value)
        elif value is not hook and _wraps_a_variable(value):
            pending += vars(value).values()
        elif not (value is None or type(value) in (bool, int, float, str) or any(value is x for x in HARMLESS)):
            raise _ReachesOut
    if not variables:
        raise _ReachesOut
    return variables


def _wraps_a_variable(value: Any) -> bool:
    attributes = {} if isinstance(value, ModuleType | type) else getattr(value, "__dict__", {})
    return any(isinstance(each, ContextVar) for each in attributes.values())


def _hooked(model: Module) -> dict[Module, set[ContextVar[Any]]]:
    """Each module that has hooks, with the variables that they reach."""
    return {
        module: {variable for table, key in hooks for variable in _variables_of(table[key])}
        for module in model.modules()
        if (hooks := user_hooks(module))
    }


def has_other_hooks(model: Module) -> bool:
    """True if one of them reaches more than context variables."""
    try:
        _hooked(model)
    except _ReachesOut:
        return True
    return False


def _sets_its_variables(model: Module, call: Any) -> bool:
    """False if a hook would report to whoever calls the model."""
    hooked, unset = _hooked(probe := independent_copy(model)), set()

    def note(module: Module, _: Any) -> None:
        unset.update(hooked[module] - set(contextvars.copy_context()))

    for module in hooked:
        module.register_forward_pre_hook(note)
    contextvars.Context().run(run_example, probe, *call)
    return not unset


def with_its_own_hooks(model: Module, call: Any) -> Module | None:
    """A copy that has made its first call, which may install them. None unless it has hooks, and all are its own."""
    try:
        before, state = _hooked(model), Snapshot(result := independent_copy(model))
        first = run_example(result, *call)
        after = _hooked(result)
    except _ReachesOut:
        return None
    # The first call may note that it has installed them, and nothing else.
    changed = [getattr(result.get_submodule(path), name, None) for path, name in state.changed()]
    only_installed = len(after) > len(before) and all(value is True for value in changed)
    if not after or (changed and not only_installed):
        return None
    is_repeatable = agree(run_example(result, *call), first, REPEATABLE)
    return result if is_repeatable and _sets_its_variables(result, call) else None
