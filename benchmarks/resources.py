"""Memory, growth with size, and subnormal inputs: `python -m benchmarks.resources [measure ...]`."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import torch_ext
from benchmarks import float_conv, models, peers
from benchmarks.engine import optimized
from benchmarks.layers import Layer, depthwise
from benchmarks.report import Measures, run_measures
from benchmarks.timing import medians

# Each runs in a process of its own, and is given the saved model's path and the input's shape.
MEMORY_SCRIPTS = {
    "torch_ext": ("import torch, torch_ext", "m = torch.jit.load(path); run = lambda: m(torch.ones(shape))"),
    "ONNX Runtime": (
        "import numpy, onnxruntime",
        "m = onnxruntime.InferenceSession(path); run = lambda: m.run(None, {'x': numpy.ones(shape, 'f')})",
    ),
}


def _peak_megabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _with_megabytes(call: Callable[[], Any]) -> tuple[Any, float]:
    """The call's result, and by how much it raised the peak."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_megabytes()
    return call(), _peak_megabytes() - before


def many_sizes() -> Measures:
    fast, x = optimized("mobilenet_v3_small")
    fast(x)

    def sweep() -> None:
        for index in range(10_000):
            fast(torch.ones(1, 3, 32 + index // 100, 32 + index % 100))

    yield "mobilenet_v3_small at 10,000 sizes", f"{_with_megabytes(sweep)[1]:.0f} MB more"


def attention_memory() -> Measures:
    for tokens in (4_000, 16_000):
        x = torch.randn(1, 1, tokens, 64)
        torch_ext.clear_cache()
        _, megabytes = _with_megabytes(partial(torch_ext.functional.scaled_dot_product_attention, x, x, x))
        yield f"Attention over {tokens:,} tokens", f"{megabytes:.1f} MB, with its result"


def peak_memory() -> Measures:
    fast, _ = optimized("resnet50")
    peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024"
    for shape in ((1, 3, 224, 224), (8, 3, 224, 224)):
        peaks = []
        with tempfile.TemporaryDirectory() as folder:
            torch.jit.script(fast).save(Path(folder, "torch_ext"))
            peers.export_onnx(models.build("resnet50"), torch.randn(shape), Path(folder, "ONNX Runtime"))
            for name, (imports, load) in MEMORY_SCRIPTS.items():
                given = f"path, shape = {str(Path(folder, name))!r}, {shape}"
                steps = [given, imports, f"base = {peak}", load, "[run() for _ in range(5)]", f"print({peak} - base)"]
                megabytes = subprocess.check_output([sys.executable, "-Wignore", "-c", "; ".join(steps)], text=True)
                peaks.append(f"{name} {int(megabytes)} MB")
        yield f"resnet50 at batch {shape[0]}, peak above the imports", ", ".join(peaks)


def growth() -> Measures:
    pairs = {
        "3x3, pixels": (Layer(64, 64, 100), Layer(64, 64, 316)),
        "3x3, batch": (Layer(64, 64, 56, batch=2), Layer(64, 64, 56, batch=20)),
        "3x3, channels": (Layer(128, 128, 28), Layer(1280, 128, 28)),
        "1x1, pixels": (Layer(64, 64, 100, 1), Layer(64, 64, 316, 1)),
        "depthwise, pixels": (depthwise(64, 100), depthwise(64, 316)),
        "1x1, pixels, both beyond the caches": (Layer(64, 64, 520, 1), Layer(64, 64, 1644, 1)),
        "depthwise, pixels, both beyond the caches": (depthwise(64, 520), depthwise(64, 1644)),
    }
    for name, layers in pairs.items():
        calls = {str(layer): float_conv.contest(layer, packed=True).ours for layer in layers}
        small, large = medians(calls, 5).values()
        extra = []
        for call in calls.values():
            torch_ext.clear_cache()
            result, megabytes = _with_megabytes(call)
            extra.append(max(0.0, megabytes - result.nbytes / 2**20))
            del result
        memory = f"beyond the result, {extra[0]:.1f} and {extra[1]:.1f} MB"
        yield f"Ten times the work: {name}", f"{large / small:.1f} times the time; {memory}"


def subnormals() -> Measures:
    contest = float_conv.contest(Layer(64, 64, 56), packed=True)
    calls = {"torch_ext": contest.ours, **contest.peers}
    usual = medians(calls, 5)
    contest.ours.args[0].mul_(1e-40)  # the input that all of them read
    slowed = (f"{name} {seconds / usual[name]:.2f}" for name, seconds in medians(calls, 5).items())
    yield "Subnormal input, time over ordinary input", ", ".join(slowed)


if __name__ == "__main__":
    run_measures("resources", [many_sizes, attention_memory, peak_memory, growth, subnormals])
