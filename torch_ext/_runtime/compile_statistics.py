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

NEVER_CALLED = """Nothing runs on torch_ext yet: the model has not been called since it was optimized.
Costliest in PyTorch: not yet known."""
WHY_NEVER_CALLED = """If you have used the model, its library runs a copy that it made earlier, or calls no submodule.
What to do: Optimize the model before its first use. In Ultralytics, set yolo.predictor = None."""
NEW_WEIGHTS = "its weights have changed since calibration, so the scales no longer fit; call quantize again"


@dataclass
class GraphRecord:
    lines: list[str]
    work: Work
    calls: int = 0

    @property
    def causes(self) -> set[str]:
        """For which it leaves layers to PyTorch."""
        return set(self.work.layers.values())


class CompileStatistics:
    def __init__(self, precision: Precision = "float32", fallback: str = "warn") -> None:
        self.precision, self.fallback = precision, fallback
        # With their names. Those that have since left the model are here too.
        self.modules: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self.graphs: list[GraphRecord] = []
        self.in_python: dict[str, str] = {}  # the modules that are no graph, though their submodules may be, and why
        self.python_work = Work()  # outside the graphs
        self.python_calls = 0
        self._fallbacks: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._latest_copy: weakref.ref[CompileStatistics] | None = None
        self._compiled: weakref.WeakSet[CompiledGraph] = weakref.WeakSet()
        self._root: Any = lambda: None
        self._calibrated: CalibratedWeights | None = None
        self._has_new_weights = False

    def __reduce__(self) -> Any:
        return CompileStatistics, (self.precision, self.fallback)  # a copy of the model starts afresh

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompileStatistics":
        self._latest_copy = weakref.ref(fresh := CompileStatistics(self.precision, self.fallback))
        return fresh

    def for_a_copy(self) -> "CompileStatistics":
        return CompileStatistics(self.precision_now(), self.fallback)

    def add_module(self, module: Module, name: str) -> None:
        if not name:
            self._root = weakref.ref(module)
            if not isinstance(self.precision, str) and (expected := self.precision.calibrated_weights(self.modules)):
                self._calibrated = CalibratedWeights(expected)
        self.modules[module] = name

    def add_graph(self, name: str, record: GraphRecord, graph: CompiledGraph) -> None:
        self.graphs.append(record)
        self._compiled.add(graph)
        if not record.work.has_our_layers and self.fallback == "warn":
            for cause in record.causes:
                self.warn_once(cause, f"{name or 'the model'} runs in PyTorch")

    def note_call(self, record: GraphRecord) -> None:
        if self.fallback == "error":
            record.work.refuse_layers()
        record.calls += 1

    def note_fallback(self, cause: str) -> None:
        self._fallbacks[cause] += 1

    @property
    def fallbacks(self) -> Counter[str]:
        counts = self._fallbacks.copy()
        for graph in self.graphs:
            counts.update(dict.fromkeys(graph.causes, graph.calls))
        return +counts

    def follow_weights(self, same_modules: bool = True) -> None:
        """New weights in any layer move the scales of all later ones, in other graphs too."""
        if self._calibrated is None or (model := self._root()) is None:
            return
        if (are_new := not self._calibrated.are_in(model, same_modules)) != self._has_new_weights:
            self._has_new_weights = are_new
            for graph in list(self._compiled):
                graph.release()
        if are_new and same_modules:
            self.note_fallback(NEW_WEIGHTS)
            self.warn_once(NEW_WEIGHTS, "the model runs in int16 instead of int8")

    def precision_now(self) -> Precision:
        self.follow_weights(same_modules=False)
        return self.precision.without_int8() if self._has_new_weights else self.precision  # type: ignore[union-attr]

    def in_use(self) -> "CompileStatistics":
        """Some libraries run a copy of the model that they are given, and never the model itself."""
        other = self._latest_copy() if self._latest_copy is not None else None
        return self if other is None or self.was_called else other.in_use()

    def warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"torch_ext: {message}: {cause}. See torch_ext.report(model).", stacklevel=2)

    def headline(self) -> str:
        total = Work()
        total.add(self.python_work)
        for graph in self.graphs:
            total.add(graph.work, graph.calls)
        return total.headline() if self.was_called else NEVER_CALLED

    @property
    def was_called(self) -> bool:
        return bool(self.graphs or self.python_calls)

    def details(self) -> str:
        if not self.was_called:
            return "\n".join([WHY_NEVER_CALLED, *getattr(self.precision, "notes", ())])
        notes = [f"{name or 'The model'} stays in Python: {cause}." for name, cause in self.in_python.items()]
        notes += [f"The int8 layers below run in int16: {NEW_WEIGHTS}."] * self._has_new_weights
        lines = [line for graph in self.graphs for line in graph.lines]
        return "\n".join([*notes, *lines, *getattr(self.precision, "notes", ())])
