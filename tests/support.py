"""References, tolerances and random problems that the tests and the fuzzer share."""

import contextlib
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from torch_ext._library import native, ops

__all__ = ["ops"]

ROOT = Path(__file__).parent.parent
TARGETS = native.targets()
with contextlib.suppress(ValueError):  # only `make build` has it
    native.force_target("emulated")
    TARGETS.append("emulated")
native.force_target("")

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12}
CONV = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
IS_OLD_TORCH = torch.__version__ < "2.14"  # docs/guarantees.md lists what it cannot do
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this release of torch has no TorchScript")


def scripted(module):
    """A list, which is empty where there is no TorchScript."""
    return [torch.jit.script(module)] if HAS_TORCHSCRIPT else []


def traced(module, *inputs):
    return [torch.jit.trace(module, inputs, strict=False)] if HAS_TORCHSCRIPT else []


def as_saved(module):
    """The graph alone, with no model behind it to capture anew."""
    return torch.jit.script(module) if HAS_TORCHSCRIPT else pickle.loads(pickle.dumps(module))


def assert_near(actual, reference, tolerance=None):
    """Within the documented share of the reference's largest value, and not finite in the same places."""
    assert actual.shape == reference.shape
    finite = reference.isfinite()
    assert torch.equal(actual.isfinite(), finite)
    if finite.any():
        error = (actual.double() - reference.double())[finite].abs().max()
        assert error <= (tolerance or TOLERANCE[actual.dtype]) * reference[finite].abs().max()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def run_python(code, *arguments, prefix=(), check=True, cwd=None, **environment):
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def scrambled(rng, tensor):
    """The same values, in one of the layouts that users bring."""
    kind = rng.randrange(6)
    if kind < 2 or tensor.dim() < 2:
        return tensor.contiguous()
    if kind < 4:
        return channels_last(tensor)
    order = rng.sample(range(tensor.dim()), tensor.dim())
    steps = [rng.choice([1, 1, 2]) for _ in order]
    holder = tensor.new_zeros(
        [tensor.size(dim) * step + rng.randrange(3) for dim, step in zip(order, steps, strict=True)]
    )
    if holder.is_floating_point():
        holder.fill_(float("nan"))
    view = holder[tuple(slice(0, tensor.size(dim) * step, step) for dim, step in zip(order, steps, strict=True))]
    view = view.permute([order.index(dim) for dim in range(tensor.dim())]).copy_(tensor)
    strides = [
        rng.randrange(1000) if size == 1 else stride for size, stride in zip(view.shape, view.stride(), strict=True)
    ]
    return view.as_strided(view.shape, strides)


def random_bytes(shape, dtype):
    info = torch.iinfo(dtype)
    return torch.randint(info.min, info.max + 1, tuple(shape), dtype=dtype)


@dataclass
class ConvCase:
    input: tuple
    weight: tuple
    stride: list
    padding: list  # all begins, then all ends
    dilation: list
    groups: int

    @property
    def window(self):
        return self.stride, self.padding, self.dilation, self.groups


def random_conv(rng, dims=2, symmetric=False, unit_stride=False):
    kind = rng.randrange(5)
    if kind == 0:
        groups, inputs, outputs = rng.randint(1, 70), 1, rng.choice([1, 1, 1, 2, 3])
    elif kind == 1:
        inputs = outputs = rng.choice([2, 4, 8, 16])
        groups = rng.randint(1, 12)
    else:
        groups = rng.choice([1, 1, 1, 2, 3])
        inputs, outputs = (rng.choice([rng.randint(1, 5), rng.randint(1, 40), 16, 32, 70]) for _ in range(2))
    common = rng.choice([1, 2, 3, 3, 3, 5, 7] if dims < 3 else [1, 2, 3])
    taps = [common if rng.random() < 0.7 else rng.randint(1, 9 if dims < 3 else 3) for _ in range(dims)]
    stride = [1 if unit_stride else rng.choice([1, 1, 1, 2, 2, 3, 7]) for _ in range(dims)]
    dilation = [rng.choice([1, 1, 1, 1, 2, 5]) for _ in range(dims)]
    begins = [rng.choice([0, k // 2, k // 2, rng.randint(0, k + 3)]) for k in taps]
    ends = begins if symmetric else [rng.choice([begin, begin, rng.randint(0, 4)]) for begin in begins]
    longest = {1: 90, 2: 20, 3: 7}[dims]
    sizes = [
        max(rng.randint(1, longest), d * (k - 1) + 1 - b - e)
        for k, d, b, e in zip(taps, dilation, begins, ends, strict=True)
    ]
    shape = (rng.choice([1, 1, 2, 3]), groups * inputs, *sizes)
    return ConvCase(shape, (groups * outputs, inputs, *taps), stride, begins + ends, dilation, groups)


def reference_conv(x, w, bias=None, stride=1, padding=(0,), dilation=1, groups=1):
    """In float64, which also holds int8 sums exactly."""
    dims = x.dim() - 2
    sides = list(padding) * (2 * dims // len(padding))
    x = F.pad(
        x.double().contiguous(), [side for dim in reversed(range(dims)) for side in (sides[dim], sides[dims + dim])]
    )
    return CONV[dims](x, w.double().contiguous(), None if bias is None else bias.double(), stride, 0, dilation, groups)


def reference_conv_int8(x, w, zx, zw, *window):
    spatial = [1] * (x.dim() - 2)
    centred = w.double() - (0 if zw is None else zw.double().view(-1, 1, *spatial))
    return reference_conv(x.double() - zx.double().view(1, -1, *spatial), centred, None, *window).to(torch.int32)


def reference_three_body(x, row_ptr, neighbors):
    """The literal sum over ordered pairs."""
    x, forces = x.double(), torch.zeros(len(x), dtype=torch.float64)
    for i in range(len(x)):
        row = neighbors[row_ptr[i] : row_ptr[i + 1]].long()
        j, k = row.repeat_interleave(len(row)), row.repeat(len(row))
        dj, dk = x[i] - x[j], x[i] - x[k]
        fi, fj = dk.exp() * dj, dj.sin() * dk
        forces[i] += fi.sum()
        forces.index_add_(0, j, fj).index_add_(0, k, -fi - fj)
    return forces


def assert_sum_near(actual, reference):
    """For sums of unit size. A result of a few elements can cancel by chance, so 1 is the least scale."""
    one = torch.ones(1)
    assert actual.shape == reference.shape
    assert_near(torch.cat([actual.flatten(), one.to(actual.dtype)]), torch.cat([reference.flatten(), one.double()]))


def sprinkle(rng, x):
    if x.numel() and rng.random() < 0.15:
        x.view(-1)[rng.randrange(x.numel())] = rng.choice([float("nan"), float("inf"), -float("inf")])
    return x


def unit_filter(shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype) / torch.Size(shape[1:]).numel() ** 0.5
