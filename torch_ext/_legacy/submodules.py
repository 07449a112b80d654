"""Loads the `state_dict` of a model that format version 2 left in Python, and that is now one graph.

Such a file holds every weight of the original model, so the module becomes that model again, around its submodules.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from torch_ext._frontend.copying import independent_copy
from torch_ext._frontend.observe import cloned
from torch_ext._frontend.process import for_inference, our_turn
from torch_ext._frontend.sizes import terms
from torch_ext._fx import nodes
from torch_ext._runtime.copying_form import Compiled, ModelCopy, copy_with_graphs
from torch_ext._runtime.optimized import entries_under

LONGEST_SIZE = 48  # terms; version 2 gave up beyond that


class _Restorer:
    """No saved file holds it."""

    def __init__(self, whole: ModelCopy, call: Any, build: Callable[[str, Compiled], Module]) -> None:
        self._model, self._call, self._build = independent_copy(whole.model), cloned(call), build
        self._precision = whole.precision
        for weight in self._model.parameters():
            weight.data = weight.new_zeros(()).expand(weight.shape)

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "_Restorer":
        return self

    def __call__(self, state: dict[str, Any], prefix: str) -> Module | None:
        entries = entries_under(prefix, state)
        paths = {key.partition(".optimized.graph.")[0] for key in entries if ".optimized.graph." in key}
        if not paths:
            return None
        model = independent_copy(self._model)
        for weight in model.parameters():
            weight.data = torch.empty_like(weight, memory_format=torch.contiguous_format)
        inside = re.compile(rf"^({'|'.join(map(re.escape, paths))})\.original\.")
        model.load_state_dict(
            {inside.sub(r"\1.", key): x for key, x in entries.items() if ".optimized.graph." not in key}
        )
        with our_turn(), for_inference():
            pieces = copy_with_graphs(model, self._call[0], self._call[1], only=paths)
            pieces.precision = self._precision
            for each in pieces.graphs.values():
                each.quantized = not isinstance(self._precision, str)
            return pieces.assemble(self._build)


def accept_submodule_keys(
    result: Module, whole: ModelCopy, call: Any, build: Callable[[str, Compiled], Module]
) -> Module:
    if (compiled := whole.graphs.get("")) is not None:
        sizes = {
            size for node in compiled.capture.graph.nodes for size in nodes.shape(node) if not nodes.is_fixed(size)
        }
        if compiled.forgets or any(terms(size) > LONGEST_SIZE for size in sizes):
            vars(result)["_replacement"] = _Restorer(whole, call, build)
    return result
