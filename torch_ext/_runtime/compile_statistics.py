"""What has happened in the calls of a model that is optimized in place."""

import warnings
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from torch_ext._passes.precision import Precision
from torch_ext._runtime.calibrated_weights import CalibratedWeights
from torch_ext._runtime.compiled import CompiledGraph
from torch_ext._runtime.report import Work

NEW_WEIGHTS = "its weights have changed since calibration, so the scales no longer fit; call quantize again"


@dataclass
class GraphRecord:
    lines: list[str]
    work: Work
    calls: int = 0


class CompileStatistics:
    def __init__(self, precision: Precision = "float32") -> None:
        self.precision = precision
        # With their names. Those that have since left the model are here too.
        self.modules: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self.graphs: list[GraphRecord] = []
        self.in_python: dict[str, str] = {}  # the modules that are no graph, though their submodules may be, and why
        self.eager_layers = Work()
        self.fallbacks: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._latest_copy: weakref.ref[CompileStatistics] | None = None
        self._compiled: weakref.WeakSet[CompiledGraph] = weakref.WeakSet()
        self._root: Any = lambda: None
        self._calibrated: CalibratedWeights | None = None
        self._has_new_weights = False

    def __reduce__(self) -> Any:
        return CompileStatistics, (self.precision,)  # a copy of the model starts afresh

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompileStatistics":
        self._latest_copy = weakref.ref(fresh := CompileStatistics(self.precision))
        return fresh

    def for_a_copy(self) -> "CompileStatistics":
        return CompileStatistics(self.precision_now())

    def add_module(self, module: Module, name: str) -> None:
        if not name:
            self._root = weakref.ref(module)
            if not isinstance(self.precision, str) and (expected := self.precision.calibrated_weights(self.modules)):
                self._calibrated = CalibratedWeights(expected)
        self.modules[module] = name

    def add_graph(self, record: GraphRecord, graph: CompiledGraph) -> None:
        self.graphs.append(record)
        self._compiled.add(graph)

    def follow_weights(self, same_modules: bool = True) -> None:
        """New weights in any layer move the scales of all later ones, in other graphs too."""
        if self._calibrated is None or (model := self._root()) is None:
            return
        if (are_new := not self._calibrated.are_in(model, same_modules)) != self._has_new_weights:
            self._has_new_weights = are_new
            for graph in list(self._compiled):
                graph.release()
        if are_new and same_modules:
            self.fallbacks[NEW_WEIGHTS] += 1
            self.warn_once(NEW_WEIGHTS, "the model runs in int16 instead of int8")

    def precision_now(self) -> Precision:
        self.follow_weights(same_modules=False)
        return self.precision.without_int8() if self._has_new_weights else self.precision  # type: ignore[union-attr]

    def in_use(self) -> "CompileStatistics":
        """Some libraries run a copy of the model that they are given, and never the model itself."""
        other = self._latest_copy() if self._latest_copy is not None else None
        return self if other is None or self.graphs or self.fallbacks else other.in_use()

    def warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"torch_ext: {message}: {cause}. See torch_ext.report(model).", stacklevel=2)

    def headline(self) -> str:
        total = Work()
        total.add(self.eager_layers)
        for graph in self.graphs:
            total.add(graph.work, graph.calls)
        if not self.graphs and not self.fallbacks:
            return "Nothing runs on torch_ext yet: the first call captures.\nCostliest in PyTorch: not yet known."
        return total.headline()

    def details(self) -> str:
        notes = [f"{name or 'The model'} stays in Python: {cause}." for name, cause in self.in_python.items()]
        notes += [f"The int8 layers below run in int16: {NEW_WEIGHTS}."] * self._has_new_weights
        lines = [line for graph in self.graphs for line in graph.lines]
        return "\n".join([*notes, *lines, *getattr(self.precision, "notes", ())])
