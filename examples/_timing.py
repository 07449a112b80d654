import statistics
import time
from collections.abc import Callable
from typing import Any


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the milliseconds of a call. The first calls capture the model, and are left out."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return result, statistics.median(times[3:]) * 1e3
