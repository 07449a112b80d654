"""A 16-bit tensor before an int16 layer gives the bits of that layer rounding its own input."""

import pytest
import torch
from networks import ready
from support import assert_same
from torch import nn

import torch_ext
from torch_ext._library import native

pytestmark = pytest.mark.usefixtures("no_grad")


class Block(nn.Module):
    """Its first layer reads rows that have gaps between them, and its last adds a residual."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, outputs), nn.Linear(outputs, inputs + 5)

    def forward(self, x):
        return x + self.last(self.first(x[..., 2:-3]).relu())


def run(fast, x, threads):
    """The result, and how many 16-bit tensors were made for it."""
    torch.set_num_threads(threads)
    native.start_timing()
    result = fast(x)
    return result, sum(stage.algorithm == "rounding" for stage in native.stop_timing())


def check(model, x, inputs):
    native.force_algorithm("direct")  # which also forces int16, where a target would not gain from it
    fast = torch_ext.optimize(model, (x,), precision="int16")
    assert (fast(x) - model(x)).norm() < 1e-3 * model(x).norm()
    for each in inputs:
        (expected, none), (result, tensors) = run(fast, each, 1), run(fast, each, 8)
        assert none == 0
        assert tensors > 0
        assert_same(result, expected)


@pytest.mark.parametrize(("rows", "inputs"), [(250, 257), (131, 700), (77, 1283)])
def test_rows_of_any_kind_keep_their_bits(target, rows, inputs):
    x = torch.randn(rows, inputs + 5)
    odd = x.clone()
    odd[0, 9], odd[5, -9], odd[-1, 40] = torch.nan, 1e30, -torch.inf
    odd[33], odd[34], odd[35] = 0, x[34] + 100, x[35] * 1e-20
    check(ready(Block(inputs, 1000)), x, [x, odd, x + 100])


def test_images_keep_their_bits(target):
    model = ready(nn.Sequential(nn.Conv2d(8, 512, 3, 1, 1), nn.SiLU(), nn.Conv2d(512, 1024, 1), nn.MaxPool2d(2)))
    x = torch.randn(2, 8, 9, 11)
    check(model, x, [x])


def test_two_threads_each_round_their_own():
    native.force_algorithm("direct")
    x = torch.randn(128, 773)
    fast = torch_ext.optimize(ready(Block(768, 1024)), (x,), precision="int16")
    assert [run(fast, x, threads)[1] for threads in (2, 8)] == [0, 2]
