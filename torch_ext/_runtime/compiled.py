"""Runs a graph that Dynamo found, for the compile backend and for models that are optimized in place.

Dynamo passes parameters as inputs, but folding needs them as constants. So the passes run for the parameters that a
graph is called with, and again when those change.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._capture.dynamo import Traced, drop_guards
from torch_ext._capture.errors import NotCapturable
from torch_ext._capture.process import for_inference
from torch_ext._passes.pipeline import run_passes
from torch_ext._passes.precision import Precision, set_precision
from torch_ext._runtime.emit import eager_function
from torch_ext._runtime.layouts import storages
from torch_ext._runtime.stale_packings import forget_packings
from torch_ext._runtime.weights import Watch, interned


class OtherKindOfWeight(Exception):
    """A weight's type, size, dtype or device is no longer what Dynamo traced, and no guard has said so."""


def _kind(value: Any) -> Any:
    return type(value), *((value.shape, value.dtype, value.device, value.layout) if isinstance(value, Tensor) else ())


@dataclass
class _Build:
    watch: Watch
    function: Callable[..., Any]
    buffers: list[Tensor]
    owners: list[Any]  # weak references, whose callbacks drop this


class CompiledGraph:
    """Modules of one class may share a graph, each with its own parameters. Results carry no gradient."""

    def __init__(self, module: fx.GraphModule, traced: Traced, precision: Precision) -> None:
        self._module, self._traced, self._precision = module, traced, precision
        count = len(traced.graph.find_nodes(op="placeholder"))
        self._variables = [index for index in range(count) if index not in traced.weights]
        self._builds: dict[tuple[int, ...], _Build] = {}
        self._stays_in_pytorch = False
        self._unguarded: list[Any] | None = None  # the weights' kinds, once Dynamo no longer checks them

    def take_over_guards(self, values: Sequence[Any]) -> None:
        """The watch reads each weight anyway, and at a third of the cost. Calls may then raise OtherKindOfWeight."""
        self._unguarded = [(_kind(values[index]), values[index].stride()) for index in self._traced.weights]
        placeholders = self._module.graph.find_nodes(op="placeholder")
        sources = {placeholders[index].meta["grapharg"].source for index in self._traced.weights}
        drop_guards(lambda guard: guard.originating_source in sources and guard.create_fn_name() == "TENSOR_MATCH")

    def build(self, values: Sequence[Any]) -> fx.Graph:
        """For the weights among a call's values. Returns the graph after the passes."""
        weights = [values[index] for index in self._traced.weights]
        for weight, (kind, strides) in zip(weights, self._unguarded or (), strict=False):
            if _kind(weight) != kind or weight.stride() != strides:
                raise OtherKindOfWeight
        watch = Watch(weights)  # first, so that a write during the build is seen by the next call
        with for_inference():
            graph = self._traced.bound(dict(zip(self._traced.weights, weights, strict=True)))
            run_passes(graph)
            if isinstance(self._precision, str):
                set_precision(graph, self._precision)
                function = None
            else:
                graph, function = self._precision.finish(graph)
            function, constants = (function, []) if function else eager_function(graph)
        given = storages(weights)
        buffers = [each if storages(each) <= given else interned(each) for each in constants]
        # The packed form of a weight that is used as it is would outlive a change that only the watch can see.
        forget_packings(each for each in buffers if storages(each) <= given)
        builds, key = self._builds, tuple(map(id, weights))
        owners = [weakref.ref(weight, lambda _: builds.pop(key, None)) for weight in weights]
        builds[key] = _Build(watch, function, buffers, owners)
        return graph

    def __call__(self, *values: Any) -> Any:
        weights = [values[index] for index in self._traced.weights]
        key = tuple(map(id, weights))
        build = self._builds.get(key)
        if not self._stays_in_pytorch and (build is None or not build.watch.holds(weights)):
            try:
                self.build(values)
                build = self._builds[key]
            except NotCapturable as error:
                warn_of(error)
                self._stays_in_pytorch = True
        if build is None or self._stays_in_pytorch:
            return without_gradient(self._module, *values)
        was_enabled, final = torch.is_grad_enabled(), self._traced.final_grad_mode
        torch._C._set_grad_enabled(False)
        try:
            return build.function(build.buffers, *[values[index] for index in self._variables])
        finally:
            torch._C._set_grad_enabled(was_enabled if final is None else final)


def warn_of(error: NotCapturable) -> None:
    warnings.warn(f"torch_ext: a graph stays in PyTorch: {error}", stacklevel=3)


def without_gradient(module: fx.GraphModule, *values: Any) -> Any:
    if any(node.target is torch._C._set_grad_enabled for node in module.graph.nodes):
        return module(*values)  # it sets the mode itself, and may mean to leave it changed
    with torch.no_grad():
        return module(*values)
