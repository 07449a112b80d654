"""Describes what a guard has observed, so that another process can tell whether it observes the same."""

import enum
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_NAMED_BY_REPR = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_WRAPPED = ("__func__", "fget", "__wrapped__", "func")  # where methods, properties, caches and partials keep theirs
_PATCHED_BY_DYNAMO = {(torch.nn.Module, "__init__"), (torch.nn.Module, "__setstate__")}  # once it has first run


class Indescribable(Exception):
    """Nothing that another process could check says what the object is."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _constant(value: Any) -> str:
    if isinstance(value, CodeType):
        return _digest_of_code(value)
    if isinstance(value, tuple | frozenset):  # the order of a set differs between processes
        return str((list if isinstance(value, tuple) else sorted)(map(_constant, value)))
    return repr(value)


@functools.lru_cache(maxsize=8192)
def _digest_of_code(code: CodeType) -> str:
    """It ignores the file and the lines, which a move changes."""
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return digest(repr((code.co_code, getattr(code, "co_exceptiontable", 0), names, counts, _constant(code.co_consts))))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from codes_in(inner) if isinstance(inner, CodeType) else ()


def function_in(value: Any) -> FunctionType | None:
    if isinstance(value, staticmethod | classmethod | property | functools.partial | functools.cached_property) or (
        type(value).__module__ == "functools" and hasattr(type(value), "cache_info")
    ):
        return function_in(next(getattr(value, name) for name in _WRAPPED if hasattr(value, name)))
    return value if type(value) is FunctionType else None


class Describer:
    """Equal descriptions mean equal values, or the same classes and functions with the same code."""

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()  # that the descriptions cover
        self._known: dict[int, tuple[Any, str]] = {}
        self._identities: dict[int, tuple[Any, int]] = {}

    def identity(self, value: Any) -> tuple[str, int]:
        """Two objects that are described alike get different numbers."""
        return self(value), self._identities.setdefault(id(value), (value, len(self._identities)))[1]

    def __call__(self, value: Any) -> str:
        if type(value) in _LITERALS or isinstance(value, _NAMED_BY_REPR):
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"
            try:
                text = self._anew(value)
            finally:
                del self._known[id(value)]
            self._known[id(value)] = value, text if len(text) < 64 else digest(text)
        return self._known[id(value)][1]

    def _anew(self, value: Any) -> str:
        if isinstance(value, CodeType):
            self.codes.update(codes_in(value))
            return _digest_of_code(value)
        if isinstance(value, ModuleType):
            return f"module {value.__name__}"
        if isinstance(value, type):
            return self._class(value)
        if type(value) is FunctionType:
            return self._function(value)
        return f"{self(type(value))} {self._contents(value)}"

    def _contents(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return value.name, self(value.value)
        if isinstance(value, set | frozenset):
            return sorted(map(self, value))
        if isinstance(value, tuple | list):
            return list(map(self, value))
        if isinstance(value, Mapping):
            return [(self(key), self(item)) for key, item in value.items()]
        if isinstance(value, MethodType):
            return self(value.__func__), self(value.__self__)
        if isinstance(value, functools.partial):
            return self((value.func, value.args, value.keywords))
        if function := function_in(value):
            return self(function)
        if inspect.isbuiltin(value) and not isinstance(value.__self__, list | dict | set):
            return value.__module__, value.__qualname__
        if isinstance(value, torch.Tensor):
            raise Indescribable("a tensor")
        if isinstance(value, torch.nn.Module):
            return self(vars(value))
        if " at 0x" not in (text := repr(value)):
            return text
        if type(value) is object or hasattr(value, "__dict__"):
            return self(getattr(value, "__dict__", None))
        raise Indescribable(type(value).__name__)

    def _class(self, kind: type) -> str:
        own = {name: each for name, each in vars(kind).items() if (kind, name) not in _PATCHED_BY_DYNAMO}
        members = [(name, self(inner)) for name, each in sorted(own.items()) if (inner := function_in(each))]
        return f"{kind.__module__}.{kind.__qualname__} {list(map(self, kind.__bases__))} {members}"

    def _function(self, function: FunctionType) -> str:
        """Dynamo guards each variable that it reads in a closure, but takes constant defaults for granted."""
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        constants = [self(each) if isinstance(each, (*_LITERALS, *_NAMED_BY_REPR)) else None for each in defaults]
        wrapped = [self(inner) for cell in function.__closure__ or () if (inner := _function_in_cell(cell))]
        return f"{function.__module__}.{function.__qualname__} {self(function.__code__)} {constants} {wrapped}"


def _function_in_cell(cell: Any) -> FunctionType | None:
    try:
        return function_in(cell.cell_contents)
    except ValueError:  # it is empty
        return None
