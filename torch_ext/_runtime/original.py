"""The model behind a whole graph. It serves the sizes that the graph must refuse, and judges other keywords.

It shares the weights that were not folded. No saved file holds it, and it retires once the graph's weights change.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from torch_ext._frontend.copying import independent_copy
from torch_ext._frontend.seeding import seeded
from torch_ext._frontend.state import Snapshot
from torch_ext._passes.precision import Precision
from torch_ext._runtime.weights import fingerprint
from torch_ext._torch_compat import TorchDispatchMode, pytree


class _Recorder(TorchDispatchMode):
    """Lists each operator with its arguments, numbering tensors as they turn up."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self._numbers: dict[Tensor, int] = {}

    def note(self, what: Any, values: Any) -> None:
        leaves, structure = pytree.tree_flatten(values)
        numbered = [
            (self._numbers.setdefault(leaf, len(self._numbers)),) if isinstance(leaf, Tensor) else repr(leaf)
            for leaf in leaves
        ]
        self.calls.append((what, structure, numbered))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(func, (args, kwargs, result, result.tolist() if func is torch.ops.aten.lift_fresh.default else None))
        return result


class Original:
    def __init__(
        self, model: torch.nn.Module, buffers: list[Tensor], precision: Precision, trace: Any, fallback: str
    ) -> None:
        self._model, self._buffers, self._fingerprint = model, buffers, fingerprint(buffers)
        self._precision, self._trace, self._fallback = precision, trace, fallback
        self._state: Any = None
        self.changed_variable: str | None = None  # once there is one, the graph is out of date

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Original | None":
        if not self.stands_for(self._buffers):
            return None
        buffers = copy.deepcopy(self._buffers, memo)
        result = Original(independent_copy(self._model), buffers, self._precision, self._trace, self._fallback)
        result.changed_variable = self.changed_variable
        return result

    def stands_for(self, buffers: list[Tensor]) -> bool:
        return self._fingerprint == fingerprint(buffers)

    @torch.no_grad()
    def __call__(self, args: Any, kwargs: Any) -> Any:
        if self._state is None:
            from torch_ext._runtime.in_place import accelerate  # Dynamo takes seconds to import

            accelerate(self._model, self._precision, self._fallback)
            self._state = Snapshot(self._model, self._trace)
        try:
            return self._model(*args, **kwargs)
        finally:
            self.changed_variable = self.changed_variable or self._state.first_change()

    @torch.no_grad()
    def runs_alike(self, *calls: Any) -> bool:
        """True if each of these functions of the model makes it run the same operators on the same tensors.

        None of them may change its state.
        """
        model, traces = independent_copy(self._model), []
        before = Snapshot(model, self._trace)
        for call in calls:
            with seeded(), _Recorder() as recorder:
                recorder.note("result", call(model))
            traces.append(recorder.calls)
        return all(trace == traces[0] for trace in traces) and not before.first_change()
