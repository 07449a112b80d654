"""Small models, and checks that the whole-model tests share."""

import contextlib

import torch
import torch.nn.functional as F
from support import assert_near
from torch import nn
from torch.utils import _pytree as pytree

from torch_ext._library import native

ATEN_KERNELS = {"aten::convolution", "aten::max_pool2d", "aten::batch_norm", "aten::addmm"}


def ready(model):
    """In eval mode, with batch norms that do something."""
    for module in model.modules():
        if isinstance(getattr(module, "running_var", None), torch.Tensor):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.2)
    return model.eval()


class Tiny(nn.Module):
    """One of most things that get fused."""

    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        )
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.gate = nn.Conv2d(width, width, 1)
        self.project = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(2 * width)
        self.mix = nn.Conv2d(2 * width, width, 1)
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        y = F.silu(self.depthwise(x))
        y = y * self.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid()
        y = self.project(y)
        y += x
        y = F.avg_pool2d(F.relu(self.norm(torch.cat([y, x], 1))), 2, ceil_mode=True)
        y = F.hardswish(self.mix(y)).mean((2, 3), keepdim=True)
        return self.head(y.view(y.size(0), -1))


class Joined(nn.Module):
    """One of each group of layers that becomes a single call."""

    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU6(), nn.Conv2d(16, 16, 3, 2, 1, groups=16))
        self.branches = nn.ModuleList([nn.Conv2d(16, 3, 1), nn.Conv2d(16, 5, 3, padding=1)])
        self.mix = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.pair(x)
        kept, other = torch.cat([branch(x).relu() for branch in self.branches], 1).chunk(2, 1)
        y = torch.cat([kept, self.mix(other)], 1)
        batch, channels, height, width = y.size()
        return y.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, -1, height, width)


class Lambda(nn.Module):
    """`function(self, *inputs)` as a model with these submodules."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)
        ready(self)

    def forward(self, x):
        return self.function(self, x)


def operators_run(model, *inputs):
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(*inputs)
    return [event.name for event in profile.events()]


@torch.no_grad()
def stages_run(model, *inputs):
    """The name and algorithm of each stage of the engine."""
    native.start_timing()
    model(*inputs)
    return [(stage.name, stage.algorithm) for stage in native.stop_timing()]


@contextlib.contextmanager
def on_our_kernels(expected=True):
    """PyTorch's results would pass every comparison."""
    before = native.results_made()
    yield
    assert (native.results_made() > before) == expected, "our kernels did not run" if expected else "our kernels ran"


@torch.no_grad()
def assert_same_behaviour(fast, model, *args, tolerance=1e-5, ours=True, **kwargs):
    with on_our_kernels(ours):
        actual, structure = pytree.tree_flatten(fast(*args, **kwargs))
    expected, expected_structure = pytree.tree_flatten(model(*args, **kwargs))
    assert structure == expected_structure
    for a, e in zip(actual, expected, strict=True):
        assert a.dtype == e.dtype
        assert_near(a, e, tolerance)
