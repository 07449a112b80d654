"""Runs a graph that Dynamo found, for the compile backend and for models that are optimized in place.

Dynamo passes parameters as inputs, but folding needs them as constants. So the passes run for the parameters that a
graph is called with, and again when those change.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext import _torch_compat as compat
from torch_ext._frontend.dynamo import Traced
from torch_ext._frontend.process import for_inference
from torch_ext._fx import nodes
from torch_ext._fx.errors import FallbackError, NotCapturable
from torch_ext._fx.facts import facts
from torch_ext._fx.layouts import storages
from torch_ext._library import native, ops
from torch_ext._passes.caches import defer_writes, deferrable_writes, mark_appends, mark_overwrites
from torch_ext._passes.pipeline import FOLDING, finish, run_passes
from torch_ext._passes.precision import Precision, leave_large_models_unpacked
from torch_ext._runtime.buffers import with_buffers
from torch_ext._runtime.emit import Emitter
from torch_ext._runtime.memo import Memo
from torch_ext._runtime.partitions import drop_int16
from torch_ext._runtime.report import work_of
from torch_ext._runtime.weights import arm_barriers, arm_barriers_if_due, fingerprint, interned


class OtherKindOfWeight(Exception):
    """A weight's size, strides, dtype or device is no longer what Dynamo traced, and no guard has said so."""


def _kind(value: Tensor) -> Any:
    return value.shape, value.dtype, value.device, value.layout == torch.strided and value.stride()


def _geometry(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


@dataclass
class _Build:
    """It holds none of the model's memory: weights that are used as they are come with each call."""

    function: Callable[..., Any]
    inputs: list[int]  # the arguments that are no constants
    constants: list[Any]  # None in the place of each view
    views: list[tuple[int, int, Any]]  # a place, the argument that goes there, and its geometry if that is another
    storages: set[int]  # of the weights
    written: list[int]  # the arguments whose new values the function returns, after the graph's results
    owners: list[Any] = field(default_factory=list)  # weak references to the storages, whose callbacks drop this

    def __call__(self, values: Sequence[Any]) -> Any:
        constants = self.constants.copy()
        for place, index, geometry in self.views:
            constants[place] = values[index] if geometry is None else values[index].as_strided(*geometry)
        results = self.function(constants, *[values[index] for index in self.inputs])
        if not self.written:
            return results
        for index, value in zip(self.written, results[-len(self.written) :], strict=True):
            values[index].copy_(value)  # it only counts the write, where the engine has made it already
        return results[: -len(self.written)]


class CompiledGraph:
    """Modules of one class may share a graph, each with its own parameters. Results carry no gradient."""

    def __init__(
        self, traced: Traced, precision: Callable[[], Precision], path: str | None = None, fallback: str = "warn"
    ) -> None:
        """`path` is that of a module in a model that is optimized in place."""
        self._traced, self._precision, self._path = traced, precision, path
        self._fallback = fallback
        self.weights = traced.weights  # the arguments that are taken for constants
        self._kinds: dict[int, Any] = {}
        names = deferrable_writes(traced.graph) if path is not None else []
        inputs = enumerate(traced.graph.find_nodes(op="placeholder"))
        self._written = {index: node.name for index, node in inputs if node.name in names}
        self._builds: dict[tuple[int, bool], _Build] = {}  # by `_key`
        self._buffer_fingerprints: dict[int, int] = {}  # at the latest build
        self._changed_buffers: set[int] = set()  # between the last two calls
        self._stays_in_pytorch = False

    def _key(self, values: Sequence[Any]) -> tuple[int, bool]:
        """The fingerprint of the weights, and whether the writes to the arguments can wait for the end of the call."""
        weights, written = fingerprint([values[index] for index in self.weights]), self._written
        if not written:
            return weights, False
        others = [each for index, each in enumerate(values) if index not in written and isinstance(each, Tensor)]
        return weights, ops._are_apart.default([values[index] for index in written], others)

    def build(self, values: Sequence[Any]) -> tuple[_Build, fx.Graph]:
        """For the weights among a call's values. The graph is the one after the passes."""
        weights = {index: values[index] for index in self.weights}
        if any(self._kinds.setdefault(index, _kind(weight)) != _kind(weight) for index, weight in weights.items()):
            raise OtherKindOfWeight
        key = self._key(values)  # first, so that a write during the build is seen by the next call
        self._buffer_fingerprints = {n: fingerprint([weights[n]]) for n in weights.keys() & self._traced.buffers}
        with for_inference():
            graph, precision = self._traced.bound(weights), self._precision()
            written = self._written if key[1] and isinstance(precision, str) else {}
            if written:
                defer_writes(graph, [*written.values()])
            run_passes(graph, until=FOLDING)
            graph, function = (
                (finish(graph, precision), None) if isinstance(precision, str) else precision.finish(graph)
            )
            if self._fallback == "error":
                work_of(graph, "").refuse_layers()
            mark_overwrites(graph, [*written.values()])
            function, constants = (function, []) if function else self._function_of(graph, precision != "float32")
            own, views = _separated(constants, weights)
        inputs = [index for index in range(len(values)) if index not in weights]
        build = _Build(function, inputs, own, views, storages(list(weights.values())), [*written])
        builds = self._builds
        build.owners = [
            weakref.ref(each.untyped_storage(), lambda _: builds.pop(key, None)) for each in weights.values()
        ]
        outdated = [old for old, other in list(builds.items()) if other.storages == build.storages and old[0] != key[0]]
        for old in outdated:
            builds.pop(old, None)
        builds[key] = build
        return build, graph

    def _function_of(self, finished: fx.Graph, rounds: bool) -> tuple[Callable[..., Any], list[Tensor]]:
        if not rounds:
            leave_large_models_unpacked(finished)
        if self._path is not None:
            inputs = self._traced.graph.find_nodes(op="placeholder")
            caches = {inputs[index].name for index in self._traced.caches}
            mark_appends(finished, [node for node in finished.find_nodes(op="placeholder") if node.name in caches])
            for node in finished.nodes:
                facts(node).layer = nodes.layer_path(self._path, node)
        return eager_function(finished, rounds)

    @property
    def updates_caches(self) -> bool:
        return bool(self._written or self._traced.caches)

    def release(self) -> None:
        """Frees all that was made of the weights. A later call makes it again."""
        weights = {storage for build in list(self._builds.values()) for storage in build.storages}
        self._builds.clear()
        native.forget_weights(list(weights))

    def _note_changing_buffers(self, values: Sequence[Any]) -> None:
        """A buffer that is new in each of two calls running is state, and becomes an input."""
        changed = {index for index, old in self._buffer_fingerprints.items() if old != fingerprint([values[index]])}
        if again := changed & self._changed_buffers:
            self.weights = [index for index in self.weights if index not in again]
            self._builds.clear()
        self._changed_buffers = changed

    def __call__(self, *values: Any) -> Any:
        arm_barriers_if_due()
        build = self._builds.get(self._key(values))
        if build is not None:
            self._changed_buffers.clear()
        elif not self._stays_in_pytorch:
            self._note_changing_buffers(values)
            try:
                build, _ = self.build(values)
            except NotCapturable as error:
                fall_back(error, self._fallback)
                self._stays_in_pytorch = True
        was_enabled, final = torch.is_grad_enabled(), self._traced.final_grad_mode
        compat.set_grad_enabled(False)
        try:
            return self._traced.in_pytorch(*values) if build is None else build(values)
        finally:
            compat.set_grad_enabled(was_enabled if final is None else final)


def eager_function(graph: fx.Graph, rounds: bool) -> tuple[Callable[..., Any], list[Tensor]]:
    """A function for eager calls alone, and the buffers that it takes before the graph's inputs."""
    graph, buffers = with_buffers(graph, to_be_saved=False)
    if not rounds:
        drop_int16(graph)
    return partial(Emitter(graph).eager_function(), Memo()), list(buffers.values())


def _separated(constants: list[Tensor], weights: dict[int, Tensor]) -> tuple[list[Any], list[tuple[int, int, Any]]]:
    """The constants that were made of the weights, and how to view the weights for the others."""
    owners = {(*storages(weight), weight.dtype): index for index, weight in weights.items()}
    given, own, views = storages(list(weights.values())), list[Any](), []
    for place, constant in enumerate(constants):
        if (index := owners.get((*storages(constant), constant.dtype))) is None:
            own.append(interned(constant.clone() if storages(constant) & given else constant))
        else:
            own.append(None)
            is_same = _geometry(constant) == _geometry(weights[index])
            views.append((place, index, None if is_same else _geometry(constant)))
    arm_barriers(own)
    return own, views


def fall_back(error: NotCapturable, fallback: str) -> None:
    if fallback == "error":
        raise FallbackError("", str(error)) from None
    warnings.warn(f"torch_ext: a graph stays in PyTorch: {error}", stacklevel=3)
