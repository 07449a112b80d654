"""The modules that `optimize` and `quantize` return. Pickles name these classes: keep them loadable."""

import copy
import functools
import hashlib
import linecache
import math
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from torch_ext._capture.errors import first_line
from torch_ext._capture.state import Snapshot
from torch_ext._runtime.format import FORMAT_VERSION, check_version
from torch_ext._runtime.interface import PLAIN, ArgumentMismatch, Interface, filled
from torch_ext._runtime.layouts import in_order, orders_if_separate, orders_of, tensors_in
from torch_ext._runtime.memo import Memo
from torch_ext._runtime.migration import rename_version_1
from torch_ext._runtime.weights import KeepsPackedWeights, arm_barriers_if_due
from torch_ext._runtime.whole import RAISED, WholeModel

if TYPE_CHECKING:
    from torch_ext._int8.blueprint import Blueprint

MOST_CAUSES = 4  # that a part remembers, since each names a size
VERSION_1 = [1]  # stands for the precisions of a quantized module that follows the rules of that format
_source_users: Counter[str] = Counter()


def _under(prefix: str, state: Any) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


class OptimizedModule(KeepsPackedWeights, WholeModel):
    """Runs generated source over buffers that hold plain weights."""

    # None of these is annotated `Any`, which TorchScript takes for `Final` on Python 3.10.
    _sources: tuple[str, ...]  # of `forward`, of `_function` and, if there is one, of `_remembering`
    _function: Callable[..., Any]
    _remembering: Callable[..., Any] | None = None
    _literals = frozenset[str]()  # the buffers that the architecture alone decides
    _precisions: list[int] | None = None  # of a quantized module; its blueprint explains them
    _blueprint: "Blueprint | None" = None
    _version = FORMAT_VERSION  # a state_dict records it

    @classmethod
    def from_source(cls, method: str, function: str, remembering: str | None = None) -> "OptimizedModule":
        members: dict[str, Any] = _functions_from(method) | {"_function": staticmethod(function_from(function))}
        members["_sources"] = method, function
        if remembering is not None:
            members["_sources"] += (remembering,)
            members["_remembering"] = staticmethod(function_from(remembering))
        return type("OptimizedModule", (cls,), members)().eval()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__
        if "_interface" not in self.__dict__:
            return call(*args, **kwargs)
        # `forward` takes only the tensors, for TorchScript's sake.
        if kwargs or len(args) != len(self._interface.names):
            return self._at_any_size(lambda *_, **__: call(*self._tensors(args, kwargs)), args, kwargs)
        return self._at_any_size(call, args, kwargs)

    def train(self, mode: bool = True) -> "OptimizedModule":
        return super().train(False)  # batch norm is folded, and dropout is gone

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._precisions is not None and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["precisions"] = list(self._precisions)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        check_version(metadata.get("version", 1), "state_dict")
        if self._precisions is not None:
            self._take_precisions(
                state, prefix, metadata.get("precisions", VERSION_1 if "version" in metadata else None)
            )
        fits = _under(prefix, state).keys() == self._buffers.keys()
        if not fits and metadata.get("version", 1) == 1:
            fits = rename_version_1(state, prefix, self._buffers, self._literals)  # type: ignore[arg-type]
        older = None if fits or self._original is None else self._original.with_a_fixed_batch()
        if older is not None and rename_version_1(state, prefix, older._buffers, older._literals):
            self._become(older)
        super()._load_from_state_dict(state, prefix, metadata, *args, **kwargs)

    def _become(self, other: "OptimizedModule") -> None:
        self.__class__, self._buffers, self._literals = type(other), other._buffers, other._literals

    def _fits(self, state: Any, prefix: str) -> bool:
        given = _under(prefix, state)
        return given.keys() == self._buffers.keys() and all(
            getattr(given[name], "shape", None) == buffer.shape for name, buffer in self.named_buffers()
        )

    def _take_precisions(self, state: Any, prefix: str, given: list[int] | None) -> None:
        if given == self._precisions or (given is None and self._fits(state, prefix)):
            return
        if self._blueprint is not None and (fitted := self._blueprint.fitted(state, prefix, given)) is not None:
            self._become(fitted)
            vars(self).update(_precisions=fitted._precisions, _refitted=True)
        elif given not in (None, VERSION_1):
            raise RuntimeError(
                "torch_ext: this state_dict holds layers of other precisions. Load it, whole, into a fresh result of "
                "quantize for the same model and keep_float."
            )

    def _run(self, *inputs: Any) -> Any:
        buffers = list(self._buffers.values())
        if torch.jit.is_tracing():  # a trace keeps sizes dynamic only inside TorchScript
            try:
                scripted = torch.jit.script(function_from(without_overloads(self._sources[1])))
            except RuntimeError as error:  # it is stricter about types than Python
                raise RuntimeError("torch_ext: TorchScript cannot express this model; use torch.export") from error
            return scripted(buffers, *inputs)
        if torch.compiler.is_compiling():
            return self._function(buffers, *inputs)
        arm_barriers_if_due()
        if self._remembering is None:
            return self._function(buffers, *inputs)
        return self._remembering(vars(self).get("_memo") or vars(self).setdefault("_memo", Memo()), buffers, *inputs)

    def __reduce__(self) -> Any:
        return module_from_source, (FORMAT_VERSION, *self._sources), self.__dict__


def without_overloads(source: str) -> str:
    """TorchScript picks each overload itself, from the types of the arguments."""
    return re.sub(r"(torch\.ops\.\w+\.\w+)\.\w+\(", r"\1(", source)


def _functions_from(source: str) -> dict[str, Any]:
    # TorchScript and tracebacks read the source through linecache.
    filename = f"<torch_ext {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    _source_users[filename] += 1
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    given = {"torch": torch, "math": math, "List": list, "Tensor": torch.Tensor, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace := dict(given))
    weakref.finalize(namespace["forward"], _forget_source, filename).atexit = False
    return {name: value for name, value in namespace.items() if name not in (*given, "__builtins__")}


def _forget_source(filename: str) -> None:
    _source_users[filename] -= 1
    if _source_users[filename] <= 0:
        del _source_users[filename]
        linecache.cache.pop(filename, None)


def function_from(source: str) -> Any:
    return _functions_from(source)["forward"]


def module_from_source(version: int, *sources: str) -> OptimizedModule:
    check_version(version, "pickle")
    return OptimizedModule.from_source(*sources)


class StructuredModule(WholeModel):
    """Gives a graph over tensors the model's own arguments and output classes. TorchScript gets the graph alone."""

    def __init__(self, graph: torch.nn.Module, interface: Interface) -> None:
        super().__init__()
        self.graph, self._interface, self.training = graph, interface, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._at_any_size(self._run, args, kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.graph(*self._tensors(args, kwargs))
        return filled(self._interface.outputs, tensors_in(result))

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self.graph

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """An exported module has a `graph` of its own, so export finds ours as `flat`. A state_dict keeps `graph`."""
        path = f"{prefix}." if prefix else ""
        for name, module in super().named_modules(memo, prefix, remove_duplicate):
            yield (f"{path}flat" if name == f"{path}graph" and "report" in vars(self) else name), module

    @property
    def flat(self) -> torch.nn.Module:
        return self.graph


class OptimizedPart(torch.nn.Module):
    """Replaces a submodule of a model that cannot be captured whole.

    The model around it is still Python, and may read the submodule's attributes or call it in ways that the
    example did not show. The original is kept to serve those.
    """

    def __init__(self, optimized: StructuredModule, original: torch.nn.Module, trace: Any = None) -> None:
        super().__init__()
        self.optimized, self.original, self.training = optimized, original, False
        vars(self)["_trace"] = trace

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if variable := vars(self).get("_changed_variable"):
            self._note_fallback(f"its '{variable}' has changed since it was captured")
            return self.original(*args, **kwargs)
        try:
            if not self.training:
                return self._in_layouts_of_original(args, kwargs)
        except (ArgumentMismatch, NotImplementedError) as error:  # the second is how a graph's checks refuse an input
            self._note_fallback(first_line(error).removeprefix("torch_ext: ").partition(". ")[0])
        except (RuntimeError, IndexError):
            if not self.optimized._interface.catches_errors:
                raise
            self._note_fallback(RAISED)
        before = Snapshot(self.original, vars(self).get("_trace"))
        try:
            return self.original(*args, **kwargs)
        finally:
            vars(self)["_changed_variable"] = before.first_change()

    def _note_fallback(self, cause: str) -> None:
        causes = vars(self).setdefault("_fallbacks", Counter())
        causes[cause if cause in causes or len(causes) < MOST_CAUSES else "for other such reasons"] += 1

    def __setattr__(self, name: str, value: Any) -> None:
        """The Python around a part may set what the graph holds as a constant."""
        if name in ("optimized", "original", "training") or name.startswith("__") or name in vars(self):
            return super().__setattr__(name, value)
        old = getattr(self.original, name, self)
        if old is not value and not (type(old) is type(value) and isinstance(old, PLAIN) and old == value):
            setattr(self.original, name, value)
            vars(self)["_changed_variable"] = name

    def _in_layouts_of_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The Python around a part may view its outputs, so they must lie as the original's would.

        For inputs that lie otherwise than the example's, one call of the original shows how.
        """
        interface = self.optimized._interface
        inputs = interface.tensors(args, kwargs)
        if torch.compiler.is_compiling() or (layout := orders_of(inputs)) == getattr(interface, "orders", layout):
            return self.optimized(*args, **kwargs)
        known = vars(self).setdefault("_output_orders", {})
        if known.get(layout) is None:
            result = self.original(*args, **kwargs)
            known[layout] = orders_if_separate(pytree.tree_leaves(result), inputs)
            return result
        leaves, structure = pytree.tree_flatten(self.optimized(*args, **kwargs))
        return pytree.tree_unflatten(list(map(in_order, leaves, known[layout])), structure)

    def __getattr__(self, name: str) -> Any:
        if name in ("optimized", "original") or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self.original, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that the model's own `isinstance` tests go the way that they did. Export derives a class from it."""
        is_export = sys._getframe(1).f_globals.get("__name__") == "torch.fx.experimental.proxy_tensor"
        return type(self) if is_export else type(self.original)

    def __reduce__(self) -> Any:
        return OptimizedPart, (self.optimized, self.original), self.__dict__

    def __bool__(self) -> bool:
        return bool(self.original)

    def __len__(self) -> int:
        return len(self.original)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.original)  # type: ignore[call-overload]

    def __getitem__(self, key: Any) -> Any:
        return self.original[key]  # type: ignore[index]

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self.optimized.graph if self.optimized._interface.is_plain else self.original


def _scriptable_copy(module: torch.nn.Module) -> torch.nn.Module:
    result = copy.copy(module)
    vars(result)["_modules"] = dict(module._modules)
    del vars(result)["__prepare_scriptable__"]
    return result


def keep_parts_from_torchscript(module: torch.nn.Module) -> bool:
    """`torch.jit.script` swaps each part for its graph, in place and for good, so it gets copies of the modules above.

    True if there is a part in this one.
    """
    if type(module) is OptimizedPart:
        return True
    holds_parts = any([keep_parts_from_torchscript(child) for child in module.children()])  # noqa: C419
    if holds_parts and not hasattr(module, "__prepare_scriptable__"):
        vars(module)["__prepare_scriptable__"] = functools.partial(_scriptable_copy, module)
    return holds_parts
