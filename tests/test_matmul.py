import itertools

import pytest
import torch
from support import assert_near, assert_same, ops

import torch_ext


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_tail(target, dtype):
    for n, p in itertools.product([1, 3, 7, 8, 13], range(1, 36)):
        a, b = torch.randn(3, n, 5, dtype=dtype), torch.randn(3, 5, p, dtype=dtype)
        for right in (b, b.mT.contiguous().mT):
            assert_near(ops.bmm(a, right), a.double() @ b.double())


@pytest.mark.parametrize(
    "size",
    [(1, 401, 530, 333), (3, 197, 64, 197), (1, 3, 700, 900), (1, 900, 40, 9), (999, 4, 4, 4), (1, 200, 3000, 200)],
)
def test_blocked_products_on_any_thread_count(size):
    batch, n, m, p = size
    a, b = torch.randn(batch, n, m), torch.randn(batch, m, p)
    for left, right in [(a, b), (a, b.mT.contiguous().mT), (a.mT.contiguous().mT, b)]:
        results = []
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(ops.bmm(left, right))
            assert_same(results[-1], results[0])
        assert_near(results[0], a.double() @ b.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("depth", "columns"), [(1, 17), (5, 64), (256, 127), (257, 129), (700, 1003)])
def test_one_row_times_a_matrix(target, dtype, depth, columns):
    a = torch.randn(3, 1, 2 * depth, dtype=dtype)[..., ::2]
    b = torch.randn(3, depth, columns + 5, dtype=dtype)[..., 2:-3]
    c = torch.randn(3, 1, columns, dtype=dtype)
    results = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        results.append(ops.baddbmm(c, a, b, beta=0.5, alpha=-2))
        assert_same(results[-1], results[0])
    assert_near(results[0], c.double() / 2 - 2 * a.double() @ b.double())
    assert_near(ops.baddbmm_(c.fill_(float("nan")), a, b, beta=0), a.double() @ b.double())


@pytest.mark.parametrize("columns", [3, 40])
def test_beta_zero_ignores_nan_in_c(columns):
    a, b, c = torch.randn(2, 4, 5), torch.randn(2, 5, columns), torch.full((2, 4, columns), float("nan"))
    assert_near(ops.baddbmm(c, a, b, beta=0, alpha=2), 2 * (a.double() @ b.double()))
    assert_near(ops.baddbmm_(c, a, b, beta=0), a.double() @ b.double())


def test_in_place_form_returns_c_and_bumps_its_version():
    a, b, c = torch.randn(2, 4, 5), torch.randn(2, 6, 5), torch.ones(2, 4, 6)
    assert ops.baddbmm_(c, a, b.mT) is c
    assert c._version > 0
    assert_near(c, 1 + a.double() @ b.double().mT)


def test_overlap_is_refused_exactly():
    memory = torch.randn(2, 4, 12)
    c, a, b = memory[..., :4], memory[..., 4:8], memory[..., 8:]
    expected = c.double() + a.double() @ b.double()
    assert_near(ops.baddbmm_(c, a, b), expected)
    for bad in (c, memory[..., 3:7], c.mT):
        with pytest.raises(RuntimeError, match="overlaps a or b"):
            ops.baddbmm_(c, bad, b)
    with pytest.raises(RuntimeError, match="overlap in memory"):
        ops.baddbmm_(torch.zeros(1, 4, 4).expand(2, 4, 4), a, b)


def test_empty_sizes():
    assert_same(ops.bmm(torch.empty(2, 3, 0), torch.empty(2, 0, 4)), torch.zeros(2, 3, 4))
    assert_same(
        ops.baddbmm(torch.ones(4), torch.empty(2, 3, 0), torch.empty(2, 0, 4), beta=3), torch.full((2, 3, 4), 3.0)
    )
    assert ops.bmm(torch.empty(0, 3, 2), torch.empty(0, 2, 4)).shape == (0, 3, 4)


def test_functional_forms_broadcast_and_take_out():
    a, b, c, out = torch.randn(2, 3, 4), torch.randn(2, 4, 5), torch.randn(5), torch.empty(0)
    assert torch_ext.functional.baddbmm(c, a, b, beta=2, alpha=0.5, out=out) is out
    assert_near(out, torch.baddbmm(c, a, b, beta=2, alpha=0.5))
    assert_near(torch_ext.functional.bmm(a, b, out=out), a @ b)
