"""What has happened in the calls of a model that is optimized in place."""

import warnings
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from torch_ext._passes.precision import Precision
from torch_ext._passes.report import Work


@dataclass
class GraphRecord:
    lines: list[str]
    work: Work
    calls: int = 0


class Ledger:
    def __init__(self, precision: Precision = "float32") -> None:
        self.precision = precision
        self.modules: weakref.WeakSet[Module] = weakref.WeakSet()  # those that have since left the model too
        self.graphs: list[GraphRecord] = []
        self.in_python: dict[str, str] = {}  # the modules that are no graph, though their submodules may be, and why
        self.eager_layers = Work()
        self.fallbacks: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._latest_copy: weakref.ref[Ledger] | None = None

    def __reduce__(self) -> Any:
        return Ledger, (self.precision,)  # a copy of the model starts afresh

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ledger":
        self._latest_copy = weakref.ref(fresh := Ledger(self.precision))
        return fresh

    def in_use(self) -> "Ledger":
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
        lines = [line for graph in self.graphs for line in graph.lines]
        return "\n".join([*notes, *lines, *getattr(self.precision, "notes", ())])
