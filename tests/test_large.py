"""Tensors of more than 2^31 elements."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, ops, random_bytes, reference_conv_int8

import torch_ext

pytestmark = pytest.mark.slow
LAYOUTS = [torch.contiguous_format, torch.channels_last]
PLACES = [0, 5000, 8184]  # rows at the start, in the middle, and past element 2^31


def huge(layout):
    x = torch.empty(1, 32, 8200, 8200, dtype=torch.uint8, memory_format=layout).fill_(3)
    assert x.numel() > 2**31
    for row in PLACES:
        x[:, :, row : row + 16] = random_bytes((1, 32, 16, 8200), torch.uint8)
    return x


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pooling(layout):
    x = huge(layout)
    y = ops.max_pool2x2(x)
    for row in PLACES:
        assert_same(y[:, :, row // 2 : row // 2 + 8], F.max_pool2d(x[:, :, row : row + 16].float(), 2).byte())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("groups", [1, 32])
def test_int8_convolution(layout, groups):
    x, w = huge(layout), random_bytes((32, 32 // groups, 3, 3), torch.int8)
    y = torch_ext.functional.qconv(
        x, 1.0, 128, w, 1.0, output_scale=2048.0, output_zero_point=128, padding=1, groups=groups
    )
    assert y.numel() > 2**31
    for row in PLACES:
        sums = reference_conv_int8(x[:, :, row : row + 16], w, torch.tensor(128), None, 1, [0, 1], 1, groups)
        assert_same(y[:, :, row + 1 : row + 15], ((sums / 2048).round() + 128).clamp(0, 255).byte())
