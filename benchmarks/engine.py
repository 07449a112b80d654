"""What the engine costs beside the arithmetic, in time and in memory: `python -m benchmarks.engine [measure ...]`."""

import copy
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import nn

import torch_ext
from benchmarks import models, peers
from benchmarks.resources import peak_megabytes
from benchmarks.timing import medians

# Each runs in a process of its own, and is given the saved model's path and the input's shape.
MEMORY_SCRIPTS = {
    "torch_ext": ("import torch, torch_ext", "m = torch.jit.load(path); run = lambda: m(torch.ones(shape))"),
    "ONNX Runtime": (
        "import numpy, onnxruntime",
        "m = onnxruntime.InferenceSession(path); run = lambda: m.run(None, {'x': numpy.ones(shape, 'f')})",
    ),
}


def optimized(name: str) -> tuple[nn.Module, torch.Tensor]:
    x = torch.randn(1, 3, 224, 224)
    return torch_ext.optimize(models.build(name), (x,)), x


def step() -> None:
    x, depths = torch.randn(1, 8, 1, 1), (8, 136)
    chains = [nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(depth))).eval() for depth in depths]
    short, long = medians({str(len(m)): partial(torch_ext.optimize(m, (x,)), x) for m in chains}, 15).values()
    print(f"one more step of a plan: {(long - short) / (depths[1] - depths[0]) * 1e6:.2f} us")


def threads() -> None:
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
    print(f"MobileNetV2, over one thread: two threads {one / two:.2f}x, two callers {2 * one / callers:.2f}x")


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def new_sizes() -> None:
    for name in ("mobilenet_v3_small", "resnet18"):
        fast, _ = optimized(name)
        calls = [partial(fast, torch.randn(1, 3, size, size + 3)) for size in range(200, 240)]
        ratios = [_seconds(call) / statistics.median(_seconds(call) for _ in range(3)) for call in calls]
        print(f"{name}: the first call at a new size takes {statistics.median(ratios):.2f}x a later one's time")


def many_sizes() -> None:
    fast, x = optimized("mobilenet_v3_small")
    fast(x)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_megabytes()
    for index in range(10_000):
        fast(torch.ones(1, 3, 32 + index // 100, 32 + index % 100))
    print(f"10,000 sizes of MobileNetV3-Small: {peak_megabytes() - before:.0f} MB more")


def attention_memory() -> None:
    for tokens in (4_000, 16_000):
        x = torch.randn(1, 1, tokens, 64)
        torch_ext.clear_cache()
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_megabytes()
        torch_ext.functional.scaled_dot_product_attention(x, x, x)
        print(f"attention over {tokens} tokens: {peak_megabytes() - before:.1f} MB, with its result")


def forms() -> None:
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
        print(f"{name}, time over eager:", ", ".join(f"{form} {times[form] / times['eager']:.3f}" for form in times))


def peak_memory() -> None:
    fast, _ = optimized("resnet50")
    peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024"
    for shape in ((1, 3, 224, 224), (8, 3, 224, 224)):
        with tempfile.TemporaryDirectory() as folder:
            torch.jit.script(fast).save(Path(folder, "torch_ext"))
            peers.export_onnx(models.build("resnet50"), torch.randn(shape), Path(folder, "ONNX Runtime"))
            for name, (imports, load) in MEMORY_SCRIPTS.items():
                given = f"path, shape = {str(Path(folder, name))!r}, {shape}"
                steps = [given, imports, f"base = {peak}", load, "[run() for _ in range(5)]", f"print({peak} - base)"]
                megabytes = subprocess.check_output([sys.executable, "-Wignore", "-c", "; ".join(steps)], text=True)
                print(f"ResNet-50 at batch {shape[0]} in {name}: a peak of {int(megabytes)} MB above the imports")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    measures = {
        each.__name__: each for each in (step, threads, new_sizes, many_sizes, attention_memory, forms, peak_memory)
    }
    for chosen in sys.argv[1:] or measures:
        measures[chosen]()
