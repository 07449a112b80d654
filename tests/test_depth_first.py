"""Chains of layers that run a few rows at a time give the bits of the same layers run one by one."""

import random

import pytest
import torch
from networks import ready
from support import assert_same
from torch import nn

import torch_ext
from torch_ext._library import native

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:quantize. there was too little data"),
]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Dense(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


class Split(nn.Sequential):
    def forward(self, x):
        kept, changed = x.chunk(2, 1)
        return torch.cat([kept, changed, changed + super().forward(changed)], 1)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Gated(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x).cos()


def random_layer(rng, rank, channels):
    """A layer, and the channels that it leaves."""
    conv = getattr(nn, f"Conv{rank}d")
    taps, dilation = rng.choice([1, 1, 2, 3, 3, 3, 5, 7 if rank < 3 else 3]), rng.choice([1, 1, 1, 2])
    window = {"stride": rng.choice([1, 1, 1, 2, 3]), "padding": rng.randint(0, taps), "dilation": dilation}
    width, activation = rng.choice([4, 16, 24, 64, 96]), rng.choice([nn.ReLU, nn.SiLU, nn.Identity])()

    def same(inputs, outputs):
        return conv(inputs, outputs, taps, padding="same"), activation

    return rng.choice(
        [
            *[lambda: (nn.Sequential(conv(channels, width, taps, **window), activation), width)] * 3,
            lambda: (conv(channels, channels, taps, groups=channels, **window), channels),
            lambda: (conv(channels, width, taps, groups=2, **window), width),
            lambda: (conv(channels, width, 3, padding=1, padding_mode="replicate"), width),
            lambda: (Residual(*same(channels, width), conv(width, channels, 3, padding=1)), channels),
            lambda: (Dense(*same(channels, width)), channels + width),
            lambda: (Split(*same(channels // 2, channels // 2)), channels // 4 * 6),
            lambda: (Gated(*same(channels, channels)), channels),
            lambda: (ChannelNorm(channels), channels),
            lambda: (getattr(nn, f"MaxPool{rank}d")(3, rng.randint(1, 2), 1, ceil_mode=rng.random() < 0.5), channels),
            lambda: (getattr(nn, f"AvgPool{rank}d")(2, rng.randint(1, 2), rng.randint(0, 1)), channels),
        ]
    )()


def random_chain(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, channels = rng.choice([1, 2, 2, 2, 3]), rng.choice([4, 16, 32])
    sizes = [rng.randint(*{1: (40, 300), 2: (12, 44), 3: (8, 14)}[rank]) for _ in range(rank)]
    x = y = torch.randn(rng.choice([1, 1, 3]), channels, *sizes)
    model = nn.Sequential(getattr(nn, f"Conv{rank}d")(channels, channels, 1))
    for _ in range(rng.randint(3, 7)):
        layer, channels = random_layer(rng, rank, y.size(1))
        if channels % 4 == 0 and min(y.shape[2:]) > 6 and fits(layer, y):
            y = model.append(layer)[-1](y)
    return ready(model), x


def fits(layer, x):
    try:
        layer(x)
    except RuntimeError:
        return False
    return True


def convert(model, x, precision):
    if precision == "int8":
        return torch_ext.quantize(model, [x], progress=False, max_error=1)
    return torch_ext.optimize(model, (x,), precision=precision)


def run(fast, x, chaining):
    """The result, and how many chains made it."""
    native.force_chaining(chaining)
    native.start_timing(alone=False)
    result = fast(x)
    return result, sum("depth_first" in stage.algorithm for stage in native.stop_timing())


def check_chain(seed, precision):
    model, x = random_chain(seed)
    fast = convert(model, x, precision)
    damaged = x.clone()
    damaged.view(-1)[torch.randint(x.numel(), (3,))] = torch.tensor([1e30, 3e4, -torch.inf])
    for image in [x] if precision == "int8" else [x, damaged]:
        expected, none = run(fast, image, "never")
        assert none == 0
        for threads in (1, 3):
            torch.set_num_threads(threads)
            result, chains = run(fast, image, "always")
            assert_same(result, expected)
    return chains


@pytest.mark.parametrize("precision", ["float32", "int16", "int8"])
def test_random_chains_change_no_bit(precision):
    assert sum(check_chain(seed, precision) > 0 for seed in range(16)) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int16", "int8"])
def test_many_random_chains_change_no_bit(precision, target):
    assert sum(check_chain(seed, precision) > 0 for seed in range(16, 80)) >= 40


def test_chains_change_no_bit_on_any_target(target):
    model = ready(nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), Split(nn.Conv2d(16, 16, 3, 1, 1)), nn.Conv2d(48, 64, 1)))
    x = torch.randn(2, 3, 70, 45)
    fast = convert(model, x, "int16")
    result, chains = run(fast, x, "always")
    assert chains > 0
    assert_same(result, run(fast, x, "never")[0])


@pytest.mark.parametrize("taps", [1, 3])
def test_a_head_with_few_outputs_ends_a_chain(target, taps):
    native.force_algorithm("dots")
    model = ready(nn.Sequential(nn.Conv2d(8, 40, 3, 1, 1), nn.ReLU(), nn.Conv2d(40, 2, taps, padding="same")))
    x = torch.randn(2, 8, 23, 30)
    fast = convert(model, x, "float32")
    result, chains = run(fast, x, "always")
    assert chains == 1
    assert_same(result, run(fast, x, "never")[0])


def test_only_images_that_leave_the_cache_are_chained_by_default():
    torch.set_num_threads(2)
    model = ready(nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.MaxPool2d(2)))
    small, large = torch.randn(1, 3, 32, 32), torch.randn(1, 3, 1024, 256)
    fast = torch_ext.optimize(model, (small,))
    assert run(fast, small, "")[1] == 0
    result, chains = run(fast, large, "")
    assert chains == 1
    torch.testing.assert_close(result, model(large), rtol=1e-4, atol=1e-4)


def test_a_value_that_the_model_returns_stays_whole():
    class Pyramid(nn.ModuleList):
        def forward(self, x):
            return [x := layer(x) for layer in self][1:]

    model = ready(Pyramid(nn.Conv2d(8, 8, 3, stride, 1) for stride in (1, 2, 1, 2)))
    x = torch.randn(1, 8, 40, 40)
    results, chains = run(torch_ext.optimize(model, (x,)), x, "always")
    assert chains == 1
    torch.testing.assert_close(results, model(x), rtol=1e-4, atol=1e-4)
