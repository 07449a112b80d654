"""Growth with size, and subnormal inputs: `python -m benchmarks.resources`."""

import logging
import re
import warnings
from pathlib import Path

import torch

import torch_ext
from benchmarks import float_conv
from benchmarks.layers import Layer, depthwise
from benchmarks.timing import medians


def peak_megabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def growth() -> None:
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
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = peak_megabytes()
            result = call()
            extra.append(max(0.0, peak_megabytes() - before - result.nbytes / 2**20))
            del result
        memory = f"beyond the result, {extra[0]:.1f} and {extra[1]:.1f} MB"
        print(f"ten times the work in {name}: {large / small:.1f}x the time; {memory}")


def subnormals() -> None:
    contest = float_conv.contest(Layer(64, 64, 56), packed=True)
    calls = {"torch_ext": contest.ours, **contest.peers}
    usual = medians(calls, 5)
    contest.ours.args[0].mul_(1e-40)  # the input that all of them read
    print(
        "subnormal input:",
        ", ".join(f"{name} {seconds / usual[name]:.2f}x the time" for name, seconds in medians(calls, 5).items()),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    growth()
    subnormals()
