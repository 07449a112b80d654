"""The `torch.compile` backend: `torch.compile(model, backend="torch_ext")`.

Dynamo passes parameters as inputs, but folding needs them as constants. So the passes run for the parameters that a
graph is called with, and again when those change.
"""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._capture.dynamo import Traced, trace
from torch_ext._capture.errors import NotCapturable
from torch_ext._capture.process import for_inference
from torch_ext._packing import forget_packings
from torch_ext._passes.pipeline import run_passes
from torch_ext._runtime.emit import Emitter
from torch_ext._runtime.modules import function_from
from torch_ext._runtime.weights import Watch


@dataclass
class _Build:
    watch: Watch
    function: Callable[..., Any]
    buffers: list[Tensor]
    owners: list[Any]  # weak references, whose callbacks drop this


class CompiledGraph:
    """Modules of one class share a graph, each with its own parameters."""

    def __init__(self, module: fx.GraphModule, traced: Traced) -> None:
        self._module, self._traced = module, traced
        count = len(traced.graph.find_nodes(op="placeholder"))
        self._variables = [index for index in range(count) if index not in traced.weights]
        self._builds: dict[tuple[int, ...], _Build] = {}
        self._stays_in_pytorch = False

    def _build(self, key: tuple[int, ...], weights: list[Tensor]) -> _Build:
        watch = Watch(weights)  # first, so that a write during the build is seen by the next call
        with for_inference():
            graph = self._traced.bound(dict(zip(self._traced.weights, weights, strict=True)))
            run_passes(graph)
            emitter = Emitter(graph, [f"input_{index}" for index in self._variables])
            function = function_from(emitter.function())
        # The packed form of a weight that was used as it is would outlive a change that only the watch can see.
        forget_packings(emitter.buffers.values())
        builds = self._builds
        owners = [weakref.ref(weight, lambda _: builds.pop(key, None)) for weight in weights]
        return _Build(watch, function, list(emitter.buffers.values()), owners)

    def __call__(self, *values: Any) -> Any:
        weights = [values[index] for index in self._traced.weights]
        key = tuple(map(id, weights))
        build = self._builds.get(key)
        if not self._stays_in_pytorch and (build is None or not build.watch.holds(weights)):
            try:
                build = self._builds[key] = self._build(key, weights)
            except NotCapturable as error:
                _warn(error)
                self._stays_in_pytorch = True
        if build is None or self._stays_in_pytorch:
            return _without_gradient(self._module, *values)
        was_enabled, final = torch.is_grad_enabled(), self._traced.final_grad_mode
        torch._C._set_grad_enabled(False)
        try:
            return build.function(build.buffers, *[values[index] for index in self._variables])
        finally:
            torch._C._set_grad_enabled(was_enabled if final is None else final)


def _warn(error: NotCapturable) -> None:
    warnings.warn(f"torch_ext: a graph stays in PyTorch: {error}", stacklevel=3)


def _without_gradient(module: fx.GraphModule, *values: Any) -> Any:
    if any(node.target is torch._C._set_grad_enabled for node in module.graph.nodes):
        return module(*values)  # it sets the mode itself, and may mean to leave it changed
    with torch.no_grad():
        return module(*values)


def compile_graph(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    try:
        return CompiledGraph(module, trace(module, examples))
    except NotCapturable as error:
        _warn(error)
        return lambda *values: _without_gradient(module, *values)
