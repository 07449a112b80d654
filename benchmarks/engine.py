"""What the engine costs beside the arithmetic, and how it scales: `python -m benchmarks.engine [measure ...]`."""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn

import torch_ext
from benchmarks import models
from benchmarks.report import Measures, run_measures
from benchmarks.timing import medians


def optimized(name: str) -> tuple[nn.Module, torch.Tensor]:
    x = models.example(name)
    return torch_ext.optimize(models.build(name), (x,)), x


def step() -> Measures:
    x, depths = torch.randn(1, 8, 1, 1), (8, 136)
    chains = [nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(depth))).eval() for depth in depths]
    short, long = medians({str(len(m)): partial(torch_ext.optimize(m, (x,)), x) for m in chains}, 15).values()
    yield "One more step of a plan", (f"{(long - short) / (depths[1] - depths[0]) * 1e6:.2f} µs")


def threads() -> Measures:
    fast, x = optimized("mobilenet_v2")

    def serve(count: int) -> None:
        torch.set_num_threads(count)
        with torch.no_grad():
            for _ in range(10):
                fast(x)

    with ThreadPoolExecutor(2) as pool:
        calls = {"one": partial(serve, 1), "two": partial(serve, 2), "callers": lambda: list(pool.map(serve, [1, 1]))}
        one, two, callers = medians(calls, 15, rest=True).values()
    torch.set_num_threads(2)
    yield (
        "mobilenet_v2, speed over one thread: two threads; two callers with one each",
        f"{one / two:.2f}; {2 * one / callers:.2f}",
    )


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def new_sizes() -> Measures:
    for name in ("mobilenet_v3_small", "resnet18"):
        fast, _ = optimized(name)
        calls = [partial(fast, torch.randn(1, 3, size, size + 3)) for size in range(200, 240)]
        ratios = [_seconds(call) / statistics.median(_seconds(call) for _ in range(3)) for call in calls]
        yield f"{name}, time of the first call at a new size over a later one", f"{statistics.median(ratios):.2f}"
    fast, ids = optimized("minilm")
    lengths, ratios = [*range(12, 21)] * 5, []
    for length in lengths:  # plans for other sizes push the earlier ones out
        for other in range(21, 38):
            fast(ids[:, :other])
        call = partial(fast, ids[:, :length])
        ratios.append(_seconds(call) / statistics.median(_seconds(call) for _ in range(3)))
    yield "minilm near 16 tokens, the same", f"{statistics.median(ratios):.2f}"


def forms() -> Measures:
    for name in ("mobilenet_v2", "resnet18"):
        fast, x = optimized(name)
        program = torch.export.export(fast, (x,))
        with tempfile.TemporaryDirectory() as folder:
            package = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
            runners = {
                "eager": fast,
                "scripted": torch.jit.script(copy.deepcopy(fast)),
                "traced": torch.jit.trace(fast, (x,)),
                "exported": program.module(),
                "AOTInductor": torch._inductor.aoti_load_package(package),
                "backend": torch.compile(models.build(name), backend="torch_ext"),
            }
        times = medians({form: partial(runner, x) for form, runner in runners.items()}, 61)
        eager = times.pop("eager")
        yield (
            f"{name}, time over a plain call: {'; '.join(times)}",
            "; ".join(f"{each / eager:.2f}" for each in times.values()),
        )


def two_ranks() -> Measures:
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "examples/split_batch.py"]
    measures = ("batch 32 over two ranks of one thread", "each sample", "the link")
    for measure, line in zip(measures, subprocess.check_output(launch, text=True).splitlines(), strict=True):
        yield f"resnet18, {measure}", line.removeprefix(f"{measure}: ")


if __name__ == "__main__":
    run_measures("engine", [step, threads, new_sizes, forms, two_ranks])
