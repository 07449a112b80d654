"""Products on matrix registers: exact in int8, and for bfloat16 those of the rounded operands."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support import TARGETS, assert_near, assert_same, ops

import torch_ext
from torch_ext._library import native

pytestmark = [
    pytest.mark.skipif("amx" not in TARGETS, reason="needs a CPU with AMX"),
    pytest.mark.usefixtures("no_grad"),
]


@pytest.fixture(autouse=True, params=["before", "after"])
def guard_pages(request):
    native.force_target("amx")
    native.guard_outputs(request.param)
    yield
    native.guard_outputs("")


def run(layer, x, *constants):
    """On one thread and on three, which must agree."""
    text = "\n".join(["torch_ext program 3", "input", *["constant"] * len(constants), layer])
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results += ops.run_program(f"{text}\noutput inputs=%{len(constants) + 1}", [x], constants)
    assert_same(*results)
    return results[0]


def rounded(x):
    return x.bfloat16().double()


def test_a_linear_layer_multiplies_its_rounded_rows():
    rng = random.Random(0)
    for _ in range(40):
        rows, inputs, outputs = rng.randint(9, 150), 2 * rng.choice([1, 15, 16, 33, 192, 517]), rng.randint(1, 150)
        weight = torch.randn(outputs, inputs + 2).bfloat16()[:, 1:-1]
        weight = weight.T.contiguous().T if rng.random() < 0.5 and outputs > 1 else weight
        x, bias = torch.randn(rows, inputs), torch.randn(outputs)
        x[rng.randrange(rows), rng.randrange(inputs)] = torch.nan
        actual = run("linear inputs=%0 weight=%1 bias=%2 bfloat16=1", x, weight, bias)
        assert_near(actual, F.linear(rounded(x), weight.double(), bias.double()))


def test_a_convolution_multiplies_its_rounded_operands():
    rng = random.Random(0)
    for _ in range(40):
        inputs, outputs, groups = rng.choice([64, 70, 96, 200]), rng.choice([48, 64, 90]), rng.choice([1, 1, 2])
        taps, stride, dilation = rng.choice([3, 5]), rng.choice([1, 2]), rng.choice([1, 1, 2])
        x = torch.randn(rng.randint(1, 2), inputs * groups, rng.randint(12, 20), rng.randint(12, 37))
        x[0, rng.randrange(inputs), 5, 5] = torch.nan
        x = x.contiguous(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
        weight = torch.randn(outputs * groups, inputs, taps, taps)
        window = f"stride={stride},{stride} padding=1,1,1,1 dilation={dilation},{dilation} groups={groups}"
        actual = run(f"conv inputs=%0 weight=%1 {window} bfloat16=1", x, weight)
        assert_near(actual, F.conv2d(rounded(x), rounded(weight), None, stride, 1, dilation, groups))


def test_attention_is_as_close_as_pytorchs():
    rng = random.Random(0)
    for _ in range(20):
        queries, keys, depth = rng.randint(32, 110), rng.choice([33, 64, 333]), rng.choice([32, 35, 64, 80])
        dtype, is_causal = rng.choice([torch.float32, torch.bfloat16]), rng.random() < 0.5
        q, k, v = (torch.randn(2, count, 3, depth).bfloat16().transpose(1, 2) for count in (queries, keys, keys))
        k = k.mT.contiguous().mT if rng.random() < 0.3 else k
        exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=is_causal, scale=0.125)
        own = F.scaled_dot_product_attention(q, k.contiguous(), v, is_causal=is_causal, scale=0.125)
        if is_causal:
            v[:, :, queries:] = torch.nan  # no query sees these
        layer = f"attention inputs=%0,%1,%2 factor=0.125 causal={int(is_causal)} bfloat16=1"
        actual = run(layer, q.float(), k.to(dtype), v.to(dtype))
        assert 1e-5 * exact.norm() < (actual - exact).norm() <= (own - exact).norm()


def test_int8_sums_are_exact():
    rng = random.Random(0)
    for _ in range(60):
        inputs, taps = rng.choice([24, 64, 67, 128, 300]), rng.choice([1, 3])
        x = torch.randint(0, 256, (1, inputs, rng.randint(3, 9), rng.randint(4, 40)), dtype=torch.uint8)
        x = x.contiguous(memory_format=torch.channels_last)
        weight = torch.randint(-128, 128, (rng.randint(1, 140), inputs, taps, taps), dtype=torch.int8)
        expected = F.conv2d(x.double() - 3, weight.double(), padding=taps // 2)
        assert_same(torch_ext.functional.conv_int8(x, weight, 3, padding=taps // 2).double(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_only_a_bfloat16_model_is_rounded_and_not_in_strict_mode(dtype):
    layers = torch.nn.Conv2d(64, 64, 3), torch.nn.GELU(), torch.nn.Flatten(2), torch.nn.Linear(324, 40)
    model, x = torch.nn.Sequential(*layers).to(dtype).eval(), torch.randn(1, 64, 20, 20).to(dtype)
    fast, exact = torch_ext.optimize(model, (x,)), copy.deepcopy(model).double()(x.double())
    if dtype == torch.bfloat16:
        assert (fast(x) - exact).norm() <= (model(x) - exact).norm()
    for is_strict in (False, True):
        torch_ext.set_strict(is_strict)
        algorithms = {row.algorithm for row in torch_ext.profile(fast, x)}
        uses = ["bfloat16 direct" in algorithms, "bfloat16 gemm" in algorithms]
        assert uses == [dtype == torch.bfloat16 and not is_strict] * 2
