"""The method: contenders take turns, round after round, and their medians are compared."""

import logging
import platform
import re
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torch_ext._library import native

OURS = "torch_ext"
TURN_SECONDS = 0.02  # long enough to warm the caches and wake the threads
REST_SECONDS = 0.12  # lets a spinning thread pool fall asleep before another one runs


@dataclass
class Contest:
    """Calls that give the same result. Their owner has checked that before handing them over."""

    peers: dict[str, Callable[[], Any]]
    ours: Callable[[], Any]
    flops: float = 0  # of the direct method
    bytes: float = 0  # that any method must read and write
    float64: bool = False
    own_pools: bool = False  # some peer does not run on PyTorch's threads
    beside: dict[str, Callable[[], Any]] = field(default_factory=dict)  # timed and shown, but no peer
    note: str = ""


@dataclass
class Row:
    group: str
    name: str
    prepare: Callable[[], Contest]
    target: float | None = None  # for the group's geometric mean


def set_up() -> None:
    """Exporters and peers warn a lot, and nothing here needs a gradient."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)


def medians(calls: dict[str, Callable[[], Any]], rounds: int, rest: bool = False) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if rest:
                time.sleep(REST_SECONDS)
            call()
            turn, deadline = [], time.perf_counter() + (REST_SECONDS if rest else TURN_SECONDS)
            while len(turn) < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                turn.append(time.perf_counter() - start)
            times[name].append(statistics.median(turn))
    return {name: statistics.median(values) for name, values in times.items()}


def machine() -> str:
    # A cloud often gives all generations one name.
    fields = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    cpu = (
        "{model name} (family {cpu family}, model {model})".format_map(fields)
        if len(fields) == 3
        else platform.machine()
    )
    return f"{cpu}, {native.target()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def machine_limits() -> dict[str, float]:
    """FLOP/s in each precision, and bytes per second read from beyond the caches, on the current threads."""
    iterations, large = 1_000_000, torch.ones(64 << 20)
    calls = {
        "float32": lambda: native.run_peak_loop(False, iterations),
        "float64": lambda: native.run_peak_loop(True, iterations),
        "bandwidth": large.sum,
    }
    work = {name: 2 * calls[name]() for name in ("float32", "float64")} | {"bandwidth": large.nbytes}
    return {name: work[name] / seconds for name, seconds in medians(calls, 7).items()}


def check_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 2e-5) -> None:
    error = (actual.double() - expected.double()).abs().max() / expected.double().abs().max()
    if not error <= tolerance:
        raise AssertionError(f"wrong result: the error is {error:.2g} of the largest value")
