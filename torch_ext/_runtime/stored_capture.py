"""A capture as bytes for the disk cache. They hold no weight, and nothing that was folded from one.

In another process a capture is used only if each of its guards observes what it observed in the first. That process
then guards its own objects, as the first did.
"""

import builtins
import functools
import importlib
import io
import marshal
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import fx, nn

from torch_ext import _torch_compat as compat
from torch_ext._frontend.descriptions import Describer, Indescribable, digest, function_in
from torch_ext._frontend.dynamo_capture import Capture
from torch_ext._frontend.guard_code import observations
from torch_ext._frontend.guard_scope import imported, is_importable
from torch_ext._frontend.guard_steps import Step
from torch_ext._fx import nodes
from torch_ext._fx.facts import Facts, fields_of

_LIBRARY = Path(sysconfig.get_path("stdlib"))
_VERSIONED = ("torch", "torch_ext")  # the packages whose releases are part of every key


@dataclass(frozen=True)
class _Reference:
    node: int


@dataclass(frozen=True)
class _GlobalsOf:
    module: str

    def __reduce__(self) -> Any:
        return _names_in, (self.module,)


def key_of(module: nn.Module) -> str:
    """It only keeps the search short. The guards decide."""
    return f"{type(module).__qualname__} {[(name, each.shape, each.dtype) for name, each in module.named_parameters()]}"


def _rows(graph: fx.Graph) -> list[Any]:
    index: Any = {node: _Reference(place) for place, node in enumerate(graph.nodes)}
    return [
        (node.op, node.target, node.name, *fx.map_arg((node.args, node.kwargs), index.__getitem__), fields_of(node))
        for node in graph.nodes
    ]


def _graph(rows: list[Any]) -> fx.Graph:
    graph, made = fx.Graph(), list[fx.Node]()

    def resolved(value: Any) -> Any:
        if isinstance(value, _Reference):
            return made[value.node]
        if isinstance(value, slice):
            return slice(*resolved([value.start, value.stop, value.step]))
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        return type(value)(map(resolved, value)) if isinstance(value, list | tuple) else value

    for op, target, name, args, kwargs, known in rows:
        made.append(nodes.create(graph, op, target, resolved(args), resolved(kwargs), name))
        made[-1].meta["facts"] = Facts(**known)
    return graph


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _names_in(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _code(data: bytes, constants: tuple[Any, ...]) -> CodeType:
    return marshal.loads(data).replace(co_consts=constants)


class _Pickler(pickle.Pickler):
    """Classes and functions go by name. Any other object is refused, since its copy would be another object."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, compat.OpOverload | compat.OpOverloadPacket):
            return _operator, (str(value),)
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, FunctionType) and value.__closure__ and is_importable(value):  # such as F.max_pool2d
            return getattr, (sys.modules[value.__module__], value.__name__)
        if isinstance(value, CodeType):
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, fx.Graph):
            return _graph, (_rows(value),)
        is_plain = type(value).__module__.partition(".")[0] in ("builtins", "collections", "sympy", *_VERSIONED)
        if isinstance(value, nn.Module | nn.Parameter) or not (is_plain or isinstance(value, type)):
            raise Indescribable(type(value).__name__)
        return NotImplemented


def _dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def _by_reference(value: Any) -> Any:
    """For the globals of a module, which may have renamed itself, as `_collections_abc` does."""
    names = (value.get("__name__"), getattr(value.get("__spec__"), "name", None)) if type(value) is dict else ()
    owners = (x for x in names if type(x) is str and getattr(sys.modules.get(x), "__dict__", None) is value)
    return next(map(_GlobalsOf, owners), value)


def _description(describe: Describer, step: Step, value: Any) -> Any:
    return describe.identity(value) if step.kind == "is" else describe(value)


def _is_versioned(module: str, file: str) -> bool:
    in_library = file.startswith("<frozen") or (Path(file).is_relative_to(_LIBRARY) and "-packages" not in file)
    return in_library or module.partition(".")[0] in _VERSIONED


def _steps_to(codes: set[CodeType], describe: Describer) -> Iterator[tuple[Step, Any]]:
    """Dynamo runs some code without a guard on it, such as the methods of an object that it makes itself."""
    modules = {vars(each).get("__file__"): name for name, each in list(sys.modules.items()) if type(each) is ModuleType}
    for code in sorted(codes - describe.codes, key=lambda each: (each.co_filename, each.co_firstlineno)):
        module = modules.get(code.co_filename, "")
        if code in describe.codes or _is_versioned(module, code.co_filename):
            continue
        for name, value in _names_in(module).copy().items() if module else ():
            is_candidate = isinstance(value, type) or function_in(value)
            if is_candidate and getattr(value, "__module__", None) == module and _covers(value, code):
                yield Step(0, "once", imported(module, name)), value
                break
        if code not in describe.codes:
            raise Indescribable(code.co_name)


def _covers(value: Any, code: CodeType) -> bool:
    (describe := Describer())(value)
    return code in describe.codes


def stored(capture: Capture, observed: list[Any]) -> tuple[str, bytes]:
    """What tells the capture from others of its module, and its bytes."""
    if capture.unguarded:
        raise Indescribable(capture.unguarded)
    describe, steps = Describer(), list(capture.steps)
    descriptions = [_description(describe, step, value) for step, value in zip(steps, observed, strict=True)]
    for step, value in (*capture.constant_calls, *_steps_to(capture.codes, describe)):
        steps.append(step)
        descriptions.append(describe(value))
    names = {name: _by_reference(value) for name, value in capture.global_names.items() if name != "__builtins__"}
    if any(type(value) in (list, set) or isinstance(value, torch.Tensor) for value in names.values()):
        raise Indescribable("a global")
    rest = _dumps((capture.bytecode, capture.traced, capture.literals))
    return digest(repr(descriptions)), pickle.dumps((list(map(tuple, steps)), descriptions, _dumps(names), rest))


def loaded(data: bytes, local_names: dict[str, Any]) -> tuple[Capture, list[Any]] | None:
    """The capture and what its steps observe, if it fits this call."""
    rows, descriptions, names, rest = pickle.loads(data)
    steps, describe, observed = list(map(Step._make, rows)), Describer(), []
    global_names = {**pickle.loads(names), "__builtins__": vars(builtins)}
    for step, expected, value in zip(steps, descriptions, observations(steps, local_names, global_names), strict=True):
        if _description(describe, step, value) != expected:
            return None
        observed.append(value)
    return Capture(steps, global_names, *pickle.loads(rest)), observed
