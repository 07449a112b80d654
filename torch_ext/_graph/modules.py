"""The modules that `optimize` and `quantize` return. Pickles name these classes: keep them loadable."""

import hashlib
import linecache
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_ext._graph.interface import ArgumentMismatch, Interface, filled
from torch_ext._packing import KeepsPackedWeights


class OptimizedModule(KeepsPackedWeights):
    """Runs generated source over buffers that hold plain weights."""

    _sources: tuple[str, str]

    def train(self, mode: bool = True) -> "OptimizedModule":
        return super().train(False)  # batch norm is folded, and dropout is gone

    def _can_interpret(self, *inputs: Any) -> bool:
        """True for an ordinary eager call. Also under tracing, which keeps sizes dynamic only inside TorchScript."""
        if torch.compiler.is_compiling():
            return False
        if torch.jit.is_tracing():
            if self._program() is None:
                raise RuntimeError("torch_ext: TorchScript cannot express this model; use torch.export")
            return True
        ordinary = all(type(x) is torch.Tensor and not (x.requires_grad and torch.is_grad_enabled()) for x in inputs)
        altered = torch.is_autocast_enabled("cpu") or torch.overrides.has_torch_function(inputs)
        return ordinary and not altered and self._program() is not None

    def _program(self) -> Any:
        """The same source for TorchScript's interpreter. Calls from Python take a fifth of a small network's time."""
        kind: Any = type(self)
        if "_compiled" not in vars(kind):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # TorchScript's deprecation is not the user's doing
                    kind._compiled = torch.jit.script(_function_from(self._sources[1]))
            except RuntimeError:  # TorchScript is stricter about types than Python
                kind._compiled = None
        return kind._compiled

    def _interpret(self, *inputs: torch.Tensor) -> Any:
        # Not torch.jit.optimized_execution: with cold caches, its generator takes 1% of a small network's time.
        was_optimizing = torch._C._get_graph_executor_optimize(False)
        try:
            with torch._C._AutoDispatchBelowAutograd():
                return self._program()(list(self._buffers.values()), *inputs)
        except RuntimeError as error:  # the operator's own message ends a long TorchScript traceback
            raise RuntimeError(str(error).rpartition("RuntimeError: ")[2].strip()) from None
        finally:
            torch._C._set_graph_executor_optimize(was_optimizing)

    def __reduce__(self) -> Any:
        return module_from_source, self._sources, self.__dict__


def _function_from(source: str) -> Any:
    # TorchScript and tracebacks read the source through linecache.
    filename = f"<torch_ext {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"torch": torch, "math": math, "List": list, "Tensor": torch.Tensor, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["forward"]


def module_from_source(source: str, program: str) -> OptimizedModule:
    members = {"forward": _function_from(source), "_sources": (source, program)}
    return type("OptimizedModule", (OptimizedModule,), members)().eval()


class StructuredModule(torch.nn.Module):
    """Gives a graph over tensors the model's own arguments and output classes. TorchScript gets the graph alone."""

    def __init__(self, graph: torch.nn.Module, interface: Interface) -> None:
        super().__init__()
        self.graph, self._interface, self.training = graph, interface, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = self.graph(*self._interface.tensors(args, kwargs))
        return filled(
            self._interface.outputs, [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        )

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self.graph


class OptimizedPart(torch.nn.Module):
    """Replaces a submodule of a model that cannot be captured whole.

    The model around it is still Python, and may read the submodule's attributes or call it in ways that the
    example did not show. The original is kept to serve those.
    """

    def __init__(self, optimized: StructuredModule, original: torch.nn.Module) -> None:
        super().__init__()
        self.optimized, self.original, self.training = optimized, original, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if not self.training:
                return self.optimized(*args, **kwargs)
        except ArgumentMismatch:
            pass
        except RuntimeError as error:
            if "this model was optimized for" not in str(error):
                raise
        return self.original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("optimized", "original") or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self.original, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that the model's own `isinstance` tests go the way that they did."""
        return type(self.original)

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
