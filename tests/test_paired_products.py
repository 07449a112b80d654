"""Winograd's inner product. The emulated target runs it on any CPU."""

import copy
import random

import cases
import pytest
import torch
from support import TARGETS, assert_near, assert_same, channels_last, ops, reference_conv

import torch_ext
from torch_ext._library import native

DEPTH, COLUMNS = 301, 150


def counted(call):
    torch.set_num_threads(1)  # each thread counts its own
    before = native.paired_products()
    return call(), native.paired_products() - before


def linear(x, weight):
    return ops.fused_linear(x, weight, None, None)


@pytest.fixture(autouse=True, params=[each for each in TARGETS if each in ("avx512_vnni", "emulated")])
def pairing_target(request):
    native.force_target(request.param)
    native.force_algorithm("paired direct")
    if not counted(lambda: linear(torch.randn(8, 64), torch.randn(16, 64)))[1]:
        assert request.param != "emulated"
        pytest.skip("this CPU does not pair products")


def assert_as_accurate_as_plain_products(x, weight):
    """Each output is held to the sum of the magnitudes of its own products."""
    error = (linear(x, weight).double() - x.double() @ weight.double().T).abs()
    assert (error <= 2e-6 * (x.double().abs() @ weight.double().abs().T)).all()


@pytest.mark.parametrize("depth", [5, 6, 17, 64, 128, 131, 770])
@pytest.mark.parametrize(("rows", "columns"), [(1, 16), (23, 40), (9, 150), (130, 64)])
def test_small_integers_stay_exact(depth, rows, columns):
    x, weight = (torch.randint(1, 9, (n, depth)) * (torch.randint(2, (n, depth)) * 2.0 - 1) for n in (rows, columns))
    result, products = counted(lambda: linear(x, weight))
    assert_same(result, x @ weight.T)
    assert products > 0


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(1, 2, 1), (3, 2, 1), (3, 1, 2), (5, 1, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions(taps, stride, dilation, layout):
    x, weight = torch.randn(2, 83, 11, 12).contiguous(memory_format=layout), torch.randn(70, 83, taps, taps)
    arguments = x, weight, torch.randn(70), [stride] * 2, [1] * 4, [dilation] * 2, 1
    result, products = counted(lambda: ops.packed_conv2d(*arguments))
    assert_near(result, reference_conv(*arguments), 2e-6)
    assert products > 0


def test_random_convolutions():
    rng = random.Random(0)
    assert counted(lambda: [cases.fused_conv2d(rng) for _ in range(150)])[1] > 10


def test_each_row_keeps_its_own_accuracy():
    x = torch.randn(61, DEPTH) * torch.logspace(-30, 30, 61)[:, None]
    assert_as_accurate_as_plain_products(x, torch.randn(COLUMNS, DEPTH) * 1e-3)


@pytest.mark.parametrize("scale", [0, 1e-20, 1e-4, 0.15, 7, 1e4])
@pytest.mark.parametrize("columns", [slice(3, 4), slice(None)])
def test_each_column_keeps_its_own_accuracy(scale, columns):
    weight = torch.randn(COLUMNS, DEPTH)
    weight[columns] *= scale
    assert_as_accurate_as_plain_products(torch.randn(20, DEPTH), weight)


@pytest.mark.parametrize("count", [1, 10, 150])
@pytest.mark.parametrize(("input_factor", "weight_factor"), [(1e6, 1), (1e6, 1e-6), (1e6, 0), (100, 0.01), (1, 1e4)])
def test_outlier_channels(count, input_factor, weight_factor):
    x, weight = torch.randn(20, DEPTH), torch.randn(COLUMNS, DEPTH)
    x[:, :count] *= input_factor
    weight[:, :count] *= weight_factor
    assert_as_accurate_as_plain_products(x, weight)


@pytest.mark.parametrize("mask", [torch.tril, lambda ones: ones * torch.eye(*ones.shape)])
def test_weights_that_ignore_large_inputs_take_plain_products(mask):
    x, weight = torch.randn(20, DEPTH), mask(torch.randn(COLUMNS, DEPTH))
    x[:, 100:] *= 1e8
    assert counted(lambda: assert_as_accurate_as_plain_products(x, weight))[1] == 0


def test_weights_that_sum_to_zero_cancel_an_offset():
    x, weight = torch.randn(20, 1000) + 1000, torch.randn(COLUMNS, 1000)
    weight -= weight.mean(1, keepdim=True)
    exact = x.double() @ weight.double().T
    assert (linear(x, weight) - exact).abs().max() < 10 * (x @ weight.T - exact).abs().max()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 3e38, 0])
def test_a_bad_row_affects_no_other(value):
    x, weight = torch.randn(40, DEPTH), torch.randn(COLUMNS, DEPTH) / 100
    expected = linear(x, weight)
    x[17] *= value != 0
    x[17, 5] = value
    result = linear(x, weight)
    assert_near(result[17], x[17] @ weight.T)
    assert_same(result[torch.arange(40) != 17], expected[torch.arange(40) != 17])


def test_a_weight_that_is_not_finite():
    x, weight = torch.randn(20, DEPTH), torch.randn(COLUMNS, DEPTH)
    weight[7, 8] = float("inf")
    assert_near(linear(x, weight), x @ weight.T)


def test_sparse_and_dense_rows_mix_whatever_the_threads():
    x = channels_last((torch.randn(1, 200, 13, 13) + torch.randn(13, 13)).relu())
    arguments = x, torch.randn(256, 200, 1, 1), torch.randn(256), torch.randn(1, 256, 13, 13), [1], [0], [1], 1, "silu"
    skipped = native.sparse_products()
    result, products = counted(lambda: ops.fused_conv2d(*arguments))
    assert products > 0 and native.sparse_products() > skipped
    assert_near(result, torch.nn.functional.silu(torch.conv2d(*arguments[:3]) + arguments[3]), 2e-6)
    for threads in (2, 3):
        torch.set_num_threads(threads)
        assert_same(ops.fused_conv2d(*arguments), result)


def test_strict_mode_takes_plain_products():
    torch_ext.set_strict(True)
    assert counted(lambda: linear(torch.randn(200, DEPTH), torch.randn(COLUMNS, DEPTH)))[1] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_keeps_no_packed_copy(dtype, monkeypatch, no_grad):
    monkeypatch.setattr("torch_ext._passes.precision.MOST_PACKED_BYTES", 0)
    model, x = torch.nn.Linear(200, 260).to(dtype).eval(), torch.randn(90, 200).to(dtype)
    model.weight[70] = 0
    x[5] = 0
    fast = torch_ext.optimize(copy.deepcopy(model), inplace=True, fallback="error")
    for _ in range(2):
        result, products = counted(lambda: fast(x))
        expected = torch.nn.functional.linear(x.double(), fast.weight.double(), fast.bias.double())
        assert_near(result, expected, 2e-6 if dtype == torch.float32 else 4e-3)
        assert products > 0
        assert_same(result[5], fast.bias)
        fast.weight.mul_(3).add_(0.01)


@pytest.mark.parametrize("depth", [96, 98, 100, 102, 321, 700])
def test_int16_gives_the_same_bits_with_and_without_pairs(depth, no_grad):
    """A row with one large element keeps its whole tile from pairs."""
    native.force_algorithm("direct")
    model, x = torch.nn.Linear(depth, 112).eval(), torch.randn(47, depth)
    model.weight[3, 4] = 1
    x[31] = model.weight[5]
    fast, spiked = torch_ext.optimize(model, (x,), precision="int16"), x.clone()
    spiked[::2, 1::90] = -1e3
    assert_same(fast(x)[1::2], fast(spiked)[1::2])
    for each in (x, spiked):
        assert 1e-6 < (fast(each) - model(each)).norm() / model(each).norm() < 3e-4
