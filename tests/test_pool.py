import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, assert_same, channels_last, ops

import torch_ext


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.uint8])
def test_2x2_at_every_width(target, dtype):
    for width, padding, ceil_mode in itertools.product([*range(2, 36), 64, 127, 131], (0, 1), (False, True)):
        x = torch.randint(-128, 0, (2, 9, 7, width)).to(dtype)
        expected = F.max_pool2d(x.double(), 2, 2, padding, ceil_mode=ceil_mode).to(dtype)
        assert_same(ops.max_pool2x2(x, padding, ceil_mode), expected)


def test_nan_wins_from_every_place_in_the_window(target):
    for y, x in itertools.product(range(2), range(2)):
        image = torch.randn(1, 20, 8, 40)
        image[:, :, 2 + y, 18 + x] = float("nan")
        for layout in (image, channels_last(image)):
            assert_same(ops.max_pool2x2(layout), F.max_pool2d(image, 2))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("window", [(2, 2, 0), (2, 2, 1), (3, 2, 1), (3, 1, 1)])
def test_threads_leave_each_others_rows_alone(threads, window):
    torch.set_num_threads(threads)
    x = torch.randn(4, 37, 45, 22)
    for layout in (x, channels_last(x)):
        y, expected = ops.max_pool2d(layout, *window), F.max_pool2d(layout, *window)
        assert_same(y, expected)
        assert y.stride() == expected.stride()


def test_functional_form():
    x = torch.randn(3, 9, 9)
    assert_same(
        torch_ext.functional.max_pool2d(x, (3, 2), padding=1, ceil_mode=True),
        F.max_pool2d(x, (3, 2), padding=1, ceil_mode=True),
    )
    assert ops.max_pool2x2(torch.empty(0, 3, 4, 4)).shape == (0, 3, 2, 2)
    with pytest.raises(RuntimeError, match="return_indices"):
        torch_ext.functional.max_pool2d(x, 2, return_indices=True)


@pytest.mark.parametrize("size", [(1, 3_000_000), (3_000_000, 1), (1700, 1700)])
def test_a_long_mean_keeps_the_tolerance(target, size):
    x = torch.rand(1, 1, *size) / 10 + 0.7
    assert_near(ops.global_avg_pool2d(x), x.double().mean((2, 3), keepdim=True))
