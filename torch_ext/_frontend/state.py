"""Finds the state that a model's calls change: in its modules, and in globals, classes and closures.

An exported graph holds no state, so it may stand for a model only while that state stays as it was.
"""

import logging
import random
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext import _torch_compat as compat
from torch_ext._frontend import bytecode
from torch_ext._frontend.copying import ACCELERATOR, SLOT, WEIGHT_HOOKS
from torch_ext._torch_compat import pytree

NOT_THE_MODELS = {"torch", "torch_ext", "numpy", *sys.stdlib_module_names} - {"__main__"}
BOOKKEEPING = {*vars(Module()), "_flat_weights", "_flat_weight_refs", ACCELERATOR, SLOT}
LARGEST_ARRAY = 1 << 16  # bytes, of a NumPy array whose values are compared


def _fingerprint(value: Any, depth: int = 6) -> Any:
    if isinstance(value, Tensor):
        return id(value), compat.plain_storage(value), compat.version_of(value)
    if isinstance(value, bool | int | float | str) and not isinstance(value, torch.SymInt):
        return repr(value)
    if depth <= 0 or isinstance(value, Module | ModuleType | logging.Logger | torch.SymInt) or callable(value):
        return id(value)
    depth -= 1 if type(value) in (dict, list, tuple) else 2  # export rebuilds those, so their ids say nothing
    if isinstance(value, dict) or hasattr(value, "__dict__"):
        items = list((value if isinstance(value, dict) else vars(value)).items())
        return [(key, _fingerprint(item, depth)) for key, item in items]
    if hasattr(value, "tobytes") and getattr(value, "nbytes", 0) <= LARGEST_ARRAY:
        return value.tobytes()
    if hasattr(value, "__len__") and hasattr(value, "__iter__") and not hasattr(value, "shape"):
        return [_fingerprint(item, depth) for item in list(value)]
    return id(value)


def _contents(value: Any) -> Any:
    """A shallow copy of a container, or of an object's attributes."""
    if isinstance(value, dict | list):
        return dict(value) if isinstance(value, dict) else list(value)
    is_record = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor | ModuleType)
    return dict(vars(value)) if is_record else None


def _is_symbolic(value: Any) -> bool:
    leaves = pytree.tree_leaves([value, _contents(value)])
    return any(isinstance(leaf, torch.SymInt | torch.SymFloat | compat.FakeTensor) for leaf in leaves)


def _is_the_models(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] not in NOT_THE_MODELS


def _numpy_state() -> Any:
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random and [_fingerprint(part) for part in numpy_random.get_state(legacy=False).values()]


class CallTrace:
    """The Python that one call of a model runs. A copy shares it, and a pickle leaves it out."""

    def __init__(self, model: Module, call: Callable[[], Any]) -> None:
        self.codes: dict[CodeType, dict[str, Any]] = {}  # each with its globals
        self.uses_a_generator = False  # in a way that no operator shows
        earlier, numpy_state = sys.getprofile(), _numpy_state()
        sys.setprofile(self._note)
        try:
            call()
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
        names = {name for code in self.codes for name in code.co_names}
        self.uses_a_generator |= not names.isdisjoint(dir(sys.modules.get("numpy.random"))) and (
            numpy_state != _numpy_state() and numpy_state is not None
        )
        self.catches_errors = any(map(bytecode.catches_operator_errors, self.codes))
        self._places = list(self._find_places(model, names))

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "CallTrace":
        return self

    def _note(self, frame: Any, event: str, function: Any) -> None:
        if event == "call" and _is_the_models(frame.f_globals.get("__name__")):
            self.codes[frame.f_code] = frame.f_globals
        elif event == "c_call" and frame.f_globals.get("__name__") != "torch_ext._frontend.seeding":
            owner = getattr(function, "__self__", None)
            seeds = type(owner) is torch.Generator and function.__name__ in ("manual_seed", "seed", "set_state")
            self.uses_a_generator |= seeds or issubclass(type(owner), random.Random)

    def _find_places(self, model: Module, names: set[str]) -> Iterator[tuple[str, Any]]:
        """Each variable outside the modules that the code may reach: its name, and its namespace, class or cell."""
        pending = [each for module in model.modules() for each in (*type(module).__mro__, *vars(module).values())]
        for code, namespace in self.codes.items():
            for name in bytecode.operands([code], "LOAD_GLOBAL") | bytecode.operands([code], "STORE_GLOBAL"):
                yield name, namespace
                pending.append(namespace.get(name))
        seen: set[int] = set()
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen.add(id(value))
            if type(value) is FunctionType and value.__code__ in self.codes:
                defaults = {"defaults": (value.__defaults__, value.__kwdefaults__, vars(value))}
                yield from (
                    ("defaults", defaults),
                    *zip(value.__code__.co_freevars, value.__closure__ or (), strict=True),
                )
                pending += [_read("", cell) for cell in value.__closure__ or ()]
            elif issubclass(type(value), type | ModuleType) and _is_the_models(_home_of(value)):
                for name in (names | {"forward", "__call__"}) & vars(value).keys():
                    yield name, value if isinstance(value, type) else vars(value)
                    pending.append(vars(value)[name])

    def assigned_global(self) -> str | None:
        """One that holds a number or a tensor, and that the code assigns to on some path."""
        for code, namespace in self.codes.items():
            for name in bytecode.operands([code], "STORE_GLOBAL"):
                if type(value := namespace.get(name)) in (int, float) or isinstance(value, Tensor):
                    return name
        return None

    def restore(self, index: int, value: Any, contents: Any) -> None:
        name, place = self._places[index]
        if isinstance(place, CellType):
            place.cell_contents = value
        else:
            setattr(place, name, value) if isinstance(place, type) else place.update({name: value})
        if isinstance(contents, list):
            value[:] = contents
        elif contents is not None:
            table = value if isinstance(value, dict) else vars(value)
            table.clear()
            table.update(contents)

    def variables(self) -> Iterator[tuple[Any, str, Any]]:
        return ((index, name, _read(name, place)) for index, (name, place) in enumerate(self._places))


def _home_of(value: Any) -> str:
    return value.__module__ if isinstance(value, type) else value.__name__


def _read(name: str, place: Any) -> Any:
    if isinstance(place, CellType):
        return None if place == CellType() else place.cell_contents
    return (vars(place) if isinstance(place, type) else place).get(name)


def _attributes(model: Module) -> Iterator[tuple[Any, str, Any]]:
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        hooks = [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WEIGHT_HOOKS)]
        recomputed = {getattr(hook, "name", None) or hook._tensor_name for hook in hooks}  # type: ignore[union-attr]
        for name, value in {**vars(module), **module._buffers, **module._parameters}.items():
            if name not in BOOKKEEPING and name not in recomputed:
                yield path, name, value


class Snapshot:
    """The attributes of a model's modules, and the variables that its traced call may reach, as they are now."""

    def __init__(self, model: Module, trace: CallTrace | None = None) -> None:
        self._model, self._trace = model, trace
        self._before = self._read()

    def _read(self) -> dict[tuple[Any, str], Any]:
        found = [*_attributes(self._model), *(self._trace.variables() if self._trace else ())]
        # The value is held too, so that no new object can take its id.
        return {(owner, name): (_fingerprint(value), value, _contents(value)) for owner, name, value in found}

    def changed(self) -> list[tuple[Any, str]]:
        """Each variable's owner, which is a module's path or else a number, and its name."""
        before, after = self._before, self._read()
        return [key for key in {**before, **after} if before.get(key, [None])[0] != after.get(key, [None])[0]]

    def undo_sizes(self) -> str | None:
        """After a trace: the name of a variable in which it has left a symbolic value.

        Export does that to a copy of the model, but globals are the user's own. So their containers are refilled.
        """
        after = self._read()
        changed = [key for key, (now, *_) in after.items() if now != self._before.get(key, [None])[0]]
        symbolic = [key for key in changed if _is_symbolic(after[key][1])]
        for owner, name in symbolic:
            if self._trace is not None and isinstance(owner, int):
                self._trace.restore(owner, *self._before[owner, name][1:])
        return symbolic[0][1] if symbolic else None

    def first_change(self) -> str | None:
        return next((name for _, name in self.changed()), None)
