"""How a module is called, and how that maps to a graph over a flat list of tensors."""

import enum
import inspect
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ext._fx.errors import NotCapturable
from torch_ext._fx.layouts import orders_of
from torch_ext._torch_compat import pytree

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
UNUSABLE_NAMES = ("self", "torch", "math")  # an argument of the last two has always put a graph in a StructuredModule


@dataclass(frozen=True)
class Slot:
    """Marks the place of tensor number `index` in a structure of arguments or outputs."""

    index: int


class ArgumentMismatch(ValueError):
    """A call differs from the example in something other than its tensors."""


def with_slots(structure: Any) -> tuple[Any, list[Tensor]]:
    """The structure with a Slot for each tensor, and the tensors."""
    tensors: list[Tensor] = []

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            return Slot(len(tensors) - 1)
        if not isinstance(leaf, PLAIN):
            raise NotCapturable(
                f"it takes or returns a {type(leaf).__name__}, which is neither a tensor nor a constant"
            )
        return leaf

    return pytree.tree_map(replace, structure), tensors


def filled(structure: Any, tensors: Any) -> Any:
    return pytree.tree_map(lambda leaf: tensors[leaf.index] if isinstance(leaf, Slot) else leaf, structure)


def has_literal_keys(mapping: dict[Any, Any]) -> bool:
    """True if source code can spell each key."""

    def is_literal(key: Any) -> bool:
        if type(key) is tuple:
            return all(map(is_literal, key))
        return type(key) in (type(None), bool, int, str, bytes, torch.dtype) or (
            type(key) is float and abs(key) < math.inf
        )

    return all(map(is_literal, mapping))


def _collect(name: str, expected: Any, given: Any, tensors: dict[int, Tensor]) -> None:
    if isinstance(expected, Slot) and isinstance(given, Tensor):
        tensors[expected.index] = given
    elif isinstance(expected, list | tuple) and isinstance(given, list | tuple) and len(expected) == len(given):
        for index, pair in enumerate(zip(expected, given, strict=True)):
            _collect(f"{name}[{index}]", *pair, tensors)
    elif isinstance(expected, dict) and isinstance(given, dict) and list(expected) == list(given):
        for key in expected:
            _collect(f"{name}[{key!r}]", expected[key], given[key], tensors)
    elif expected is not given and (type(expected) is not type(given) or expected != given):
        shown, wanted = (re.sub(r"Slot\(index=\d+\)", "a tensor", repr(value)) for value in (_outline(given), expected))
        raise ArgumentMismatch(
            f"torch_ext: argument '{name}' is {shown}, but was {wanted} in the example. Only tensors may change "
            "between calls; optimize the model again for this value, or with inplace=True."
        )


def _storable(default: Any) -> Any:
    is_plain = default is inspect.Parameter.empty or all(
        isinstance(leaf, PLAIN) for leaf in pytree.tree_leaves(default)
    )
    return default if is_plain else ...


def _holds(value: Any, kind: type) -> bool:
    return any(isinstance(leaf, kind) for leaf in pytree.tree_leaves(value))


def _outline(value: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda _: Slot(0), value)


class Interface:
    catches_errors = False  # the model's Python has a handler for what an operator may raise

    def __init__(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Annotations and other defaults need not pickle, and a graph has no use for them.
        parameters = inspect.signature(module.forward).parameters.values()
        self.signature = inspect.Signature(
            [p.replace(annotation=p.empty, default=_storable(p.default)) for p in parameters]
        )
        self.arguments, tensors = with_slots(dict(self.signature.bind(*args, **kwargs).arguments))
        if not tensors:
            raise NotCapturable("it takes no tensor")
        self.names = [f"input_{index}" for index in range(len(tensors))]
        for name, value in self.arguments.items():
            if isinstance(value, Slot) and name not in UNUSABLE_NAMES:
                self.names[value.index] = name
        if len(set(self.names)) < len(tensors):
            self.names = [f"input_{index}" for index in range(len(tensors))]
        self.orders = orders_of(tensors)  # of the example
        self.kinds = [(tensor.dtype, tensor.dim()) for tensor in tensors]
        self.outputs: Any = None  # with Slots; known once the module has run

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors of a call. Raises ArgumentMismatch if anything else differs from the example."""
        given = self.signature.bind(*args, **kwargs).arguments
        found: dict[int, Tensor] = {}
        for name in dict.fromkeys([*self.arguments, *given]):
            default = self.signature.parameters[name].default
            expected, value = self.arguments.get(name, default), given.get(name, default)
            if self.signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD:
                expected, value = (dict(sorted(named.get(name, {}).items())) for named in (self.arguments, given))
            _collect(name, expected, value, found)
        return [found[index] for index in range(len(found))]

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], list[Tensor] | None]:
        """The arguments that hold no tensor, and the tensors, or None if the example had those elsewhere."""
        given, expected = (
            self._by_name(each) for each in (self.signature.bind(*args, **kwargs).arguments, self.arguments)
        )
        found: dict[int, Tensor] = {}
        others = {name: value for name, value in given.items() if not _holds(value, Tensor)}
        try:
            for name in {*given, *expected} - others.keys():
                if name in given or _holds(expected[name], Slot):
                    _collect(name, expected.get(name), given.get(name), found)
        except ArgumentMismatch:
            return others, None
        return others, [found[index] for index in range(len(found))] if len(found) == len(self.names) else None

    def _by_name(self, arguments: Any) -> dict[str, Any]:
        named = dict(arguments)
        for name, parameter in self.signature.parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                named.update(named.pop(name, {}))
        return named

    def differs_in_size_alone(self, tensors: list[Tensor]) -> bool:
        return [(tensor.dtype, tensor.dim()) for tensor in tensors] == self.kinds

    def call(self, module: torch.nn.Module, tensors: Any) -> Any:
        bound = inspect.BoundArguments(self.signature, filled(self.arguments, tensors))
        return module(*bound.args, **bound.kwargs)

    @property
    def is_plain(self) -> bool:
        """True if a generated function can stand for the module: tensors in, built-in containers out."""

        def built_in(value: Any) -> bool:
            if type(value) is dict:
                return has_literal_keys(value) and all(map(built_in, value.values()))
            if type(value) in (list, tuple):
                return all(map(built_in, value))
            return isinstance(value, (Slot, *PLAIN)) and not isinstance(value, enum.Enum)

        leading = list(self.signature.parameters)[: len(self.names)]
        return leading == self.names and len(self.arguments) == len(self.names) and built_in(self.outputs)
