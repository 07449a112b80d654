"""The captures of one module that is optimized in place."""

import contextlib
import copy
import dataclasses
import itertools
import pickle
from functools import partial
from typing import Any

import torch

from torch_ext._frontend.descriptions import Indescribable
from torch_ext._frontend.dynamo_capture import Capture, capture
from torch_ext._frontend.guard_code import Guards, observations
from torch_ext._frontend.overhead import without_collections
from torch_ext._fx.errors import NotCapturable, TooMuchArithmetic, first_line
from torch_ext._library import native
from torch_ext._runtime import disk_cache, report, stored_capture
from torch_ext._runtime.compile_statistics import CompileStatistics, GraphRecord
from torch_ext._runtime.compiled import CompiledGraph, OtherKindOfWeight
from torch_ext._runtime.gradient import with_gradient
from torch_ext._runtime.inert_arguments import reference_for, widened
from torch_ext._runtime.renaming import renamed

MISSED = object()
MOST_KEPT = 64  # of one module
# An outline fixes each number and each image's size, where a capture frees those that have changed.
MOST_WIDENINGS = 4
_serials = itertools.count()


class GraphRaised(Exception):
    """An operator raised before the graph had had any effect. The model's Python may have a handler for that."""


class _Ready:
    """A capture, bound to this process's objects."""

    def __init__(self, found: Capture, guards: Guards, name: str, statistics: CompileStatistics, origin: str) -> None:
        self.found, self.guards = dataclasses.replace(found, steps=guards.steps), guards  # those may be renamed
        self.graph = CompiledGraph(found.traced, statistics.precision_now, name)
        function = found.function(_runner(self.graph, found, name, statistics, origin))
        self.function = partial(_appending, function) if self.graph.updates_caches else function

    def under(self, found: Capture, guards: Guards) -> "_Ready":
        """The same graph, for other calls."""
        result = copy.copy(self)
        result.found, result.guards = found, guards
        return result


def _appending(function: Any, *call: Any) -> Any:
    """The bytecode puts the longer tensors in the place of the old ones, which then die unless someone holds them."""
    native.start_appending()
    try:
        return function(*call)
    finally:
        native.finish_appending()


def _runner(graph: CompiledGraph, found: Capture, name: str, statistics: CompileStatistics, origin: str) -> Any:
    traced, fast = found.traced, with_gradient(graph, found.traced)
    records: list[GraphRecord] = []

    def run(*values: Any) -> Any:
        if not records:
            with without_collections():
                finished, rounds = graph.build(values)[1], statistics.precision != "float32"
            lines = report.describe(name, finished, traced.accepts, rounds)
            records.append(GraphRecord([lines[0], f"  {origin}", *lines[1:]], report.work_of(finished, "")))
            statistics.add_graph(name, records[0], graph)
        statistics.note_call(records[0])
        try:
            return fast(*values)
        except (RuntimeError, IndexError) as error:
            if traced.is_repeatable and not isinstance(error, torch.OutOfMemoryError):
                raise GraphRaised from error
            raise

    return run


class Captures:
    def __init__(self, name: str, statistics: CompileStatistics) -> None:
        self._name, self._statistics = name, statistics
        self._ready: list[_Ready] = []  # the latest to fit comes first
        self._entry_name = f"entry_{next(_serials)}"
        self._frees_sizes, self._widenings = True, 0

    def run(self, call: dict[str, Any]) -> Any:
        """MISSED if no capture fits the call."""
        ready = self._ready
        for each in ready:
            if each.guards.check(call) is None:
                if each is not ready[0]:  # other threads may be reading the list
                    self._ready = [each, *(other for other in self._ready if other is not each)]
                try:
                    return each.function(*call.values())
                except OtherKindOfWeight:  # before the graph has had any effect
                    self.release()
                    self._ready = []
                    break
        return MISSED

    def why_none_fits(self, call: dict[str, Any]) -> str | None:
        """By the capture that the call follows furthest."""
        failures = [(each.guards.check(call) or 0, each.guards) for each in self._ready]
        index, guards = max(failures, key=lambda failure: failure[0], default=(0, None))
        return guards.subject(index) if guards else None

    def add_renamed(self, call: dict[str, Any], in_pytorch: Any) -> bool:
        """False unless the call differs from an earlier one only in the name by which it picks some submodules."""
        for each in self._ready:
            if made := renamed(each.found, each.guards, call, in_pytorch):
                origin = f"Reused from an earlier graph, whose guard on {self.why_none_fits(call)} failed."
                self._ready = [_Ready(*made, self._name, self._statistics, origin), *self._ready[: MOST_KEPT - 1]]
                return True
        return False

    def add(self, call: dict[str, Any], in_pytorch: Any) -> bool:
        """One that fits this call, from the disk cache or from Dynamo. Call it in our turn.

        False if an earlier one could be made to fit instead.
        """
        cause, key = self.why_none_fits(call), stored_capture.key_of(call["module"])
        with without_collections():
            origin, remark = "Loaded from the disk cache", ""
            if (found := _load(key, call)) is None:
                if self._widenings < MOST_WIDENINGS and self._add_widened(key, call, in_pytorch):
                    self._widenings += 1
                    return False
                origin, found = "Captured", self._capture(call)
                remark = _store(key, *found)
            guards = Guards(found[0].steps, found[1], found[0].global_names)
        if (failure := guards.check(call)) is not None:
            raise NotCapturable(f"{guards.subject(failure)} changes each time that it is read")
        origin += f", because earlier graphs failed their guard on {cause}." if cause else " at the first call."
        self._ready = [_Ready(found[0], guards, self._name, self._statistics, origin + remark), *self._ready]
        return True

    def _add_widened(self, key: str, call: dict[str, Any], in_pytorch: Any) -> bool:
        """False unless the call differs from an earlier one only in arguments that change no operator."""
        harmless = [each for each in self._ready if each.found.literals is not None]
        near = [(reference, each) for each in harmless if (reference := reference_for(each.guards, call))]
        if not near:
            return False
        reference, ready = min(near, key=lambda pair: (len(pair[0].differences), len(pair[1].guards.steps)))
        if (found := widened(ready.found, reference, call, in_pytorch)) is None:
            return False
        observed = list(observations(found.steps, call, found.global_names))
        if (guards := Guards(found.steps, observed, found.global_names)).check(call) is not None:
            return False
        self._ready = [ready.under(found, guards), *self._ready]
        _store(key, found, observed)
        return True

    def _capture(self, call: dict[str, Any]) -> tuple[Capture, list[Any]]:
        try:
            found = capture(call, self._entry_name, self._frees_sizes)
        except TooMuchArithmetic:
            self._frees_sizes = False
            found = capture(call, self._entry_name, self._frees_sizes)
        return found, list(observations(found.steps, call, found.global_names))

    def drop_latest(self) -> None:
        self._ready = self._ready[1:]

    def release(self) -> None:
        """Frees the folded and packed weights. Other threads may still be running a graph."""
        for each in self._ready:
            each.graph.release()


def _store(key: str, found: Capture, observed: list[Any]) -> str:
    """For the report: why the capture cannot be stored, if it cannot."""
    try:
        if disk_cache.is_on():
            disk_cache.write(key, *stored_capture.stored(found, observed))
    except (Indescribable, pickle.PicklingError, AttributeError, TypeError) as error:
        return f" It is not in the disk cache, since another process could not check this: {first_line(error)}."
    return ""


def _load(key: str, call: dict[str, Any]) -> tuple[Capture, list[Any]] | None:
    for name in disk_cache.names(key):
        # An entry that does not fit may name what no longer exists.
        with contextlib.suppress(Exception):
            if (data := disk_cache.read(name)) and (found := stored_capture.loaded(data, call)):
                disk_cache.note_use(name)
                return found
    return None
