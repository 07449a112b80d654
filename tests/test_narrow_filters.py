"""The filters of a bfloat16 or float16 model stay 16 bits wide."""

import copy
import gc

import pytest
import torch
from networks import on_our_kernels
from support import assert_near
from torch import nn

import torch_ext
from torch_ext import optimize, quantize
from torch_ext._library import native

pytestmark = pytest.mark.usefixtures("no_grad")
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
LAYERS = {
    "Winograd": (lambda: nn.Conv2d(32, 40, 3, padding=1), (2, 32, 20, 20)),
    "strided": (lambda: nn.Conv2d(5, 19, 3, 2), (1, 5, 11, 9)),
    "few outputs": (lambda: nn.Conv2d(6, 2, 3), (1, 6, 9, 40)),
    "regions": (lambda: nn.Conv2d(64, 64, 3, padding=6, dilation=6), (1, 64, 9, 9)),
    "grouped": (lambda: nn.Conv2d(24, 48, 3, groups=2), (1, 24, 6, 6)),
    "bottleneck": (
        lambda: nn.Sequential(nn.Conv2d(8, 48, 1), nn.Conv2d(48, 48, 3, groups=48), nn.Conv2d(48, 8, 1)),
        (1, 8, 40, 40),
    ),
    "pixel shuffle": (lambda: nn.Sequential(nn.Conv2d(8, 64, 3), nn.PixelShuffle(2)), (1, 8, 9, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 12, 4, 2), (1, 8, 5, 6)),
    "transposed groups": (lambda: nn.ConvTranspose1d(8, 12, 3, 2, groups=2), (2, 8, 15)),
    "signal": (lambda: nn.Conv1d(7, 20, 5), (2, 7, 33)),
    "volume": (lambda: nn.Conv3d(4, 16, 3), (1, 4, 5, 6, 7)),
}


def with_norm(layer, channels):
    norm = nn.BatchNorm2d(channels)
    for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        each.uniform_(0.5, 1.5)
    return nn.Sequential(layer, norm, nn.ReLU()).eval()


@each_dtype
@pytest.mark.parametrize("name", LAYERS)
def test_each_algorithm_reads_them(name, dtype):
    model, x = LAYERS[name][0]().eval().to(dtype), torch.randn(LAYERS[name][1]).to(dtype)
    if x.dim() == 4 and dtype == torch.float16:
        model = model.to(memory_format=torch.channels_last)
    fast = optimize(model, (x,), fallback="error")
    with on_our_kernels():
        assert_near(fast(x).float(), copy.deepcopy(model).float()(x.float()), 2 * torch.finfo(dtype).eps)
    assert {each.dtype for each in fast.buffers() if each.dim() > 1} == {dtype}


@each_dtype
def test_a_norm_and_an_activation_join_the_layer_and_its_packed_filter_is_as_small(dtype):
    model, x = with_norm(nn.Conv2d(128, 256, 1), 256).to(dtype), torch.randn(1, 128, 7, 7).to(dtype)
    expected = copy.deepcopy(model).float()(x.float())
    gc.collect()
    torch_ext.clear_cache()
    assert_near(optimize(model, inplace=True)(x).float(), expected, 2 * torch.finfo(dtype).eps)
    assert native.packed_bytes() == model[0].weight.nbytes
    assert "fused_conv2d + batch_norm + relu" in torch_ext.report(model)


def test_a_filter_that_stays_in_pytorch_and_one_that_is_quantized():
    layer, x = nn.Conv2d(8, 16, 3).eval().bfloat16(), torch.randn(4, 8, 9, 9).bfloat16()
    assert_near(optimize(layer, (x[0],))(x[0]).float(), layer(x[0]).float(), 2e-2)
    model = with_norm(layer, 16).bfloat16()
    assert_near(quantize(model, [x])(x).float(), model(x).float(), 4e-2)
