"""Loads the `state_dict` of a module that an earlier release left in Python, and that is now one graph.

Such a file holds every weight of the original module, so ours becomes that again, around its optimized submodules.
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
from torch_ext._passes.precision import Precision
from torch_ext._runtime.copying_form import Compiled, ModelCopy, copy_with_graphs
from torch_ext._runtime.optimized import entries_under

LONGEST_SIZE = 48  # terms; version 2 gave up beyond that
FLAGS = {"is_compiling", "is_exporting"}  # in version 3, a model that took their results for bools could be split
INSIDE = ".optimized.graph."
Build = Callable[[str, Compiled], Module]


class _Restorer:
    """No saved file holds it."""

    def __init__(self, model: Module | None, call: Any, precision: Precision, build: Build) -> None:
        self._model, self._call, self._precision, self._build = model, call, precision, build

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "_Restorer":
        return self

    def __call__(self, module: Any, state: dict[str, Any], prefix: str) -> Module | None:
        entries = entries_under(prefix, state)
        paths = {key.partition(INSIDE)[0] for key in entries if INSIDE in key}
        if self._model is None and (not entries or any(key.startswith(("optimized.", "original.")) for key in entries)):
            return None
        if not paths or self._call is None:
            return module.original if self._model is None else None
        model = independent_copy(module.original if self._model is None else self._model)
        for weight in model.parameters():
            weight.data = torch.empty_like(weight, memory_format=torch.contiguous_format)
        inside = re.compile(rf"^({'|'.join(map(re.escape, paths))})\.original\.")
        model.load_state_dict({inside.sub(r"\1.", key): x for key, x in entries.items() if INSIDE not in key})
        with our_turn(), for_inference():
            pieces = copy_with_graphs(model, self._call[0], self._call[1], only=paths)
            pieces.precision = self._precision
            for each in pieces.graphs.values():
                each.quantized = not isinstance(self._precision, str)
            return pieces.assemble(self._build)


def _hollow(model: Module) -> Module:
    for weight in (result := independent_copy(model)).parameters():
        weight.data = weight.new_zeros(()).expand(weight.shape)
    return result


def accept_old_submodules(result: Module, whole: ModelCopy, precision: Precision, build: Build) -> Module:
    """Version 2 also left a submodule alone if it had only 3-D layers, or grouped transposed ones."""
    for name, compiled in whole.graphs.items():
        sizes = {
            size for node in compiled.capture.graph.nodes for size in nodes.shape(node) if not nodes.is_fixed(size)
        }
        is_tangled = any(terms(size) > LONGEST_SIZE for size in sizes)
        reads_flags = any(not FLAGS.isdisjoint(code.co_names) for code in compiled.capture.trace.codes)
        was_split = compiled.is_prepared or compiled.capture.without_autocast or is_tangled or reads_flags
        if name or was_split:
            model, call = None if name else _hollow(whole.model), cloned(compiled.example) if was_split else None
            vars(result.get_submodule(name))["_replacement"] = _Restorer(model, call, precision, build)
    return result
