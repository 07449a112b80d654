"""Float32 keeps PyTorch's values where a shortcut would not."""

import copy
import itertools

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from networks import Lambda, assert_same_behaviour, on_our_kernels
from support import assert_same, channels_last, ops
from torch import nn

from torch_ext import functional, optimize

FACTORS = [1.05, 1.1, 1.125, 2.1, 2.25, 1.5, 0.3, 1 / 3, 3.3, 17.3]


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_resizing_picks_the_pixels_that_pytorch_does(dims, mode):
    for channels, size, factor, other in itertools.product((1, 4), (4, 7, 9, 41), FACTORS, (1, 2.1, 30)):
        x, factors = torch.randn(1, channels, *[5] * (dims - 1), size), [*[other, 1][: dims - 1], factor]
        for each in (x, channels_last(x)):
            for how in ({"scale_factor": factors}, {"size": [*x.shape[2:-1], int(size * factor)]}):
                assert_same(functional.interpolate(each, mode=mode, **how), F.interpolate(each, mode=mode, **how))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("shape", [(7, 7), (7, 130), (3, 7, 3)])
def test_a_model_picks_them_too(inplace, layout, shape):
    conv, x = nn.Conv2d if len(shape) == 2 else nn.Conv3d, layout(torch.randn(1, 4, *shape))
    model = nn.Sequential(conv(4, 4, 1), nn.Upsample(scale_factor=1.125), conv(4, 4, 1), nn.Upsample(scale_factor=2.1))
    assert_same_behaviour(optimize(copy.deepcopy(model.eval()), (x,), inplace=inplace), model, x)


@torch.no_grad()
def test_sigmoid_keeps_its_relative_accuracy(target):
    model, x = (
        nn.Sequential(nn.Linear(64, 64, bias=False), nn.Sigmoid()).eval(),
        torch.linspace(-87, 30, 640).view(-1, 64),
    )
    nn.init.eye_(model[0].weight)
    fast = optimize(model, (x,))
    with on_our_kernels():
        torch.testing.assert_close(fast(x), model(x), rtol=1e-6, atol=0)
    assert fast(torch.full((1, 64), -200.0)).eq(0).all() and fast(torch.full((1, 64), 1e30)).eq(1).all()


@pytest.mark.parametrize("name", ["silu", "gelu"])
def test_smooth_activations_err_by_a_few_roundings_at_any_size(target, name):
    x = torch.cat([torch.linspace(-100, 100, 200_001), torch.logspace(-30, 38, 999), -torch.logspace(-30, 38, 999)])
    x = torch.cat([x, torch.tensor([torch.nan, torch.inf, -torch.inf])]).view(1, 1, 1, -1)
    expected = x.double() * (x.double().sigmoid() if name == "silu" else torch.special.ndtr(x.double()))
    actual = ops.fused_conv2d(x, torch.ones(1, 1, 1, 1), None, None, [1], [0], [1], 1, name)
    torch.testing.assert_close(actual.double(), expected, rtol=4e-7, atol=2e-7, equal_nan=True)
    small = x.abs() < 1
    torch.testing.assert_close(actual[small].double(), expected[small], rtol=1e-6, atol=0)


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_keeps_its_digits_down_to_the_subnormals(target, dim):
    for width in range(1, 36):
        x = (
            (torch.rand(7, width) * -120)
            .round()
            .index_fill(1, torch.tensor(width // 2), 0)
            .transpose(1, dim)
            .contiguous()
        )
        torch.testing.assert_close(functional.softmax(x, dim).double(), x.double().softmax(dim), rtol=1e-6, atol=3e-45)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "terms",
    [
        (0.01, 0, -448, 448, torch.float8_e4m3fn),
        (2 / 255, 0, -128, 127, torch.int8),
        (float(torch.tensor(2 / 255)), 3, 0, 255, torch.uint8),
        (1e-4, 0, -32768, 32767, torch.int16),
    ],
)
def test_a_quantize_and_dequantize_pair_rounds_as_pytorch_does(inplace, terms):
    pair, x = torch.ops.quantized_decomposed, torch.arange(256.0).view(8, 32) / 255
    there, back = pair.quantize_per_tensor.default, pair.dequantize_per_tensor.default
    model = Lambda(lambda self, x: self.a(back(there(x, *terms), *terms)), a=nn.Linear(32, 8))
    assert_same_behaviour(optimize(copy.deepcopy(model), (x,), inplace=inplace), model, x)
