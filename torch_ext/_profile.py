import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torch_ext._library import native

_SECONDS = 0.3  # of calls, for each measurement
_FEWEST_CALLS = 3


@dataclass(frozen=True)
class Row:
    """One stage of the engine, or all calls of one operator outside it."""

    name: str  # in the user's model; fused layers are joined by " + "
    runs_on: str  # "torch_ext" or "PyTorch"
    shape: str
    algorithm: str
    seconds: float
    share_of_limit: float | None = None
    limit: str = ""  # "FMA peak" or "bandwidth", whichever it comes closer to


class Profile(list[Row]):
    """A list of rows that prints as a table. `seconds` is the time of a whole call."""

    def __init__(self, rows: list[Row], seconds: float, machine: str) -> None:
        super().__init__(rows)
        self.seconds, self.machine = seconds, machine

    @property
    def rows(self) -> list[Row]:
        return list(self)

    def __repr__(self) -> str:
        total = sum(row.seconds for row in self) or 1
        table = [("Layer", "Shape", "Algorithm", "ms", "Of all", "Of the limit")]
        for row in self:
            limit = "" if row.share_of_limit is None else f"{row.share_of_limit:.0%} of {row.limit}"
            table.append(
                (row.name, row.shape, row.algorithm, f"{row.seconds * 1e3:.3f}", f"{row.seconds / total:.1%}", limit)
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<<>><", widths, strict=True))
            for line in table
        ]
        theirs = sum(row.seconds for row in self if row.runs_on == "PyTorch") / total
        summary = f"{self.seconds * 1e3:.3f} ms for a call, {theirs:.0%} of it in PyTorch. {self.machine}"
        return "\n".join([*map(str.rstrip, lines), summary])


def _repeated(measure: Callable[[], Any]) -> list[Any]:
    results: list[Any] = []
    deadline = time.perf_counter() + _SECONDS
    while len(results) < _FEWEST_CALLS or time.perf_counter() < deadline:
        results.append(measure())
    return results


def _seconds(call: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(_repeated(once))


def _limits() -> tuple[float, float]:
    """FLOP/s in float32, and bytes per second from beyond the caches."""
    peak, large = partial(native.run_peak_loop, False, 200_000), torch.ones(32 << 20)
    return 2 * peak() / _seconds(peak), large.nbytes / _seconds(large.sum)


def _stages(call: Callable[[], Any], peak: float, bandwidth: float) -> list[Row]:
    def once() -> Any:
        native.start_timing()
        try:
            call()
        finally:
            stages = native.stop_timing()
        return stages

    runs, rows = _repeated(once), []
    for index, (name, kind, algorithm, source, result, _, flops, size) in enumerate(runs[0]):
        seconds = statistics.median(run[index][5] for run in runs if len(run) == len(runs[0]))
        least, limit = max((flops / peak, "FMA peak"), (size / bandwidth, "bandwidth"))
        shape = " -> ".join("x".join(map(str, sizes)) for sizes in (source, result))
        algorithm = f"int8 {algorithm}" if kind.startswith("int8") else algorithm
        rows.append(Row(name or kind, "torch_ext", shape, algorithm, seconds, least / seconds, limit))
    return rows


def _operators(call: Callable[[], Any]) -> list[Row]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler complains that it finds no GPU
    with torch.autograd.profiler.profile(record_shapes=True) as profiler:
        for _ in range(_FEWEST_CALLS):
            call()
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in profiler.function_events:
        parent = event.cpu_parent
        while parent is not None and "::" not in parent.name:  # such as Dynamo's regions
            parent = parent.cpu_parent
        if parent is None and "::" in event.name and event.name != "torch_ext::run_program":
            first: list[int] = next(filter(None, event.input_shapes), [])
            times[event.name, "x".join(map(str, first))].append(event.cpu_time_total / 1e6)
    rows = []
    for (name, shape), each in times.items():
        runs_on = "torch_ext" if name.startswith("torch_ext::") else "PyTorch"
        count = len(each) // _FEWEST_CALLS
        rows.append(Row(f"{count} x {name}", runs_on, shape, runs_on, statistics.median(each) * count))
    return sorted(rows, key=lambda row: -row.seconds)


def profile(
    model: torch.nn.Module, example_inputs: Any = (), example_kwargs: Mapping[str, Any] | None = None
) -> Profile:
    """Prints where the time of a call goes, and returns the rows.

    `model` is a result of `optimize` or `quantize`, in any form. It is called some dozens of times.
    """
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    if not args and not example_kwargs:
        raise ValueError("profile: give an example to run the model on, as in profile(model, (x,))")
    call = partial(model, *args, **(example_kwargs or {}))
    with torch.no_grad():
        call()
        peak, bandwidth = _limits()
        machine = (
            f"{native.target()} on {torch.get_num_threads()} threads: FMA peak {peak / 1e9:.0f} GFLOP/s, "
            f"bandwidth {bandwidth / 1e9:.0f} GB/s."
        )
        result = Profile([*_stages(call, peak, bandwidth), *_operators(call)], _seconds(call), machine)
    print(result)
    return result
