import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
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
    kind: str = ""  # of layer, such as "linear" or "aten::topk"


class Profile(list[Row]):
    """A list of rows that prints as a table. `seconds` is the time of a whole call."""

    def __init__(self, rows: list[Row], seconds: float, machine: str) -> None:
        super().__init__(rows)
        self.seconds, self.machine = seconds, machine

    @property
    def rows(self) -> list[Row]:
        return list(self)

    @property
    def seconds_by_kind(self) -> dict[str, float]:
        """The costliest first."""
        sums: dict[str, float] = defaultdict(float)
        for row in self:
            sums[row.kind] += row.seconds
        return dict(sorted(sums.items(), key=lambda item: -item[1]))

    def __repr__(self) -> str:
        total = sum(row.seconds for row in self) or 1

        def timed(seconds: float) -> tuple[str, str]:
            return f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}"

        layers = [("Layer", "Shape", "Algorithm", "ms", "Of all", "Of the limit")]
        for row in self:
            limit = "" if row.share_of_limit is None else f"{row.share_of_limit:.0%} of {row.limit}"
            layers.append((row.name, row.shape, row.algorithm, *timed(row.seconds), limit))
        kinds = [("Kind of layer", "ms", "Of all"), *((kind, *timed(x)) for kind, x in self.seconds_by_kind.items())]
        theirs = sum(row.seconds for row in self if row.runs_on == "PyTorch") / total
        summary = f"{self.seconds * 1e3:.3f} ms for a call, {theirs:.0%} of it in PyTorch. {self.machine}"
        return "\n".join([*_aligned(layers, "<<<>><"), "", *_aligned(kinds, "<>>"), "", summary])


def _aligned(table: list[Any], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    cells = (zip(line, sides, widths, strict=True) for line in table)
    return ["  ".join(f"{cell:{side}{width}}" for cell, side, width in line).rstrip() for line in cells]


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
    for index, stage in enumerate(runs[0]):
        seconds = statistics.median(run[index].seconds for run in runs if len(run) == len(runs[0]))
        least, limit = max((stage.flops / peak, "FMA peak"), (stage.bytes / bandwidth, "bandwidth"))
        shape = " -> ".join("x".join(map(str, sizes)) for sizes in (stage.source, stage.result))
        algorithm = f"int8 {stage.algorithm}" if stage.kind.startswith("int8") else stage.algorithm
        name = stage.name or stage.kind
        rows.append(Row(name, "torch_ext", shape, algorithm, seconds, least / seconds, limit, stage.kind))
    return _merged(rows)


def _merged(rows: list[Row]) -> list[Row]:
    """A function such as `generate` runs each layer many times. A row keeps the shape of its costliest run."""
    runs: dict[Any, list[Row]] = defaultdict(list)
    for row in rows:
        runs[row.name, row.kind, row.algorithm].append(row)
    if len(rows) < 3 * len(runs):
        return rows
    costliest = (max(each, key=lambda row: row.seconds) for each in runs.values())
    totals = (sum(row.seconds for row in each) for each in runs.values())
    return [replace(row, seconds=total) for row, total in zip(costliest, totals, strict=True)]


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
        rows.append(Row(f"{count} x {name}", runs_on, shape, runs_on, statistics.median(each) * count, kind=name))
    return sorted(rows, key=lambda row: -row.seconds)


def profile(
    model: Callable[..., Any], example_inputs: Any = (), example_kwargs: Mapping[str, Any] | None = None
) -> Profile:
    """Measures where the time of a call goes, layer by layer and by kind of layer, and prints that.

    Args:
        model: A result of `optimize` or `quantize`, or any function that calls one. It is called a dozen times or
            more, under `torch.no_grad()`.
        example_inputs: The positional arguments of the call, as a tuple. A function may need none.
        example_kwargs: Its keyword arguments.

    Returns:
        A list of rows, each with the fields `name`, `kind`, `runs_on`, `shape`, `algorithm`, `seconds`,
        `share_of_limit` and `limit`. The list's own `seconds` is the time of a whole call, and its `seconds_by_kind`
        adds up the rows.

    Raises:
        ValueError: A module is given without an example.

    Example:
        >>> model = torch_ext.optimize(torch.nn.Linear(8, 4).eval(), inplace=True)
        >>> rows = torch_ext.profile(lambda: model(torch.randn(16, 8)))
    """
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    if isinstance(model, torch.nn.Module) and not args and not example_kwargs:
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
