"""A program that extends a cache keeps its plan from one size to the next, and gives what a new plan would."""

import random

import pytest
import torch
from support import ops

import torch_ext
from torch_ext._library import native

STEP = """torch_ext program 3
input
input
input
constant
size
linear inputs=%0 weight=%3
reshape inputs=%5 axis=2 count=1 shape=2,-1
permute inputs=%6 order=0,2,1,3
elementwise expression=%7,%4,real,multiply dtype=float32
concat inputs=%1,%8 axis=2
slice inputs=%2 axis=1 end=%9.2
elementwise expression=%10,0.0,less dtype=bool
reshape inputs=%11 axis=1 count=0 shape=1,1
attention inputs=%7,%9,%9 mask=%12 factor=0.1
permute inputs=%9 order=0,1,3,2
matmul inputs=%7,%14
softmax inputs=%15 axis=-1
matmul inputs=%16,%9
reshape inputs=%9 axis=1 count=2 shape=-1
reduce inputs=%18 axis=1 function=sum
slice inputs=%3 axis=0 start=%4
reduce inputs=%20 axis=0 function=sum
concat inputs=%13,%17 axis=3
output inputs=%9
output inputs=%22
output inputs=%19
output inputs=%21"""


def run(weight, batch, tokens, cached, factor, transposed=False):
    generator = torch.Generator().manual_seed(cached)
    x, mask = torch.randn(batch, tokens, 8, generator=generator), torch.randn(batch, 900, generator=generator)
    cache = torch.randn(batch, cached, 2, 16, generator=generator).transpose(1, 2)
    return ops.run_program(STEP, [x, cache if transposed else cache.contiguous(), mask], [weight], [factor])


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_sizes_gives_the_bits_of_a_new_plan(seed):
    rng, weight, call = random.Random(seed), torch.randn(32, 8), [1, 1, 5, 1, False]
    for _ in range(150):
        call[2] += 1
        if rng.random() < 0.4:
            place = rng.randrange(5)
            call[place] = rng.choice([(1, 2, 3), (1, 2, 9), (0, 1, 30, 700), (0, 2, 5, 32), (False, True)][place])
        torch.testing.assert_close(run(weight, *call), run(weight.clone(), *call), rtol=0, atol=0)


def test_a_longer_cache_makes_no_plan_and_an_error_spoils_none():
    weight = torch.randn(32, 8)
    expected, before = run(weight, 2, 1, 5, 1), native.plans_made()
    for cached in range(6, 400, 7):
        run(weight, 2, 1, cached, 1 + cached % 3)
    assert native.plans_made() == before
    with pytest.raises(RuntimeError, match="broadcast"):
        run(weight, 2, 1, 1000, 1)
    torch.testing.assert_close(run(weight, 2, 1, 5, 1), expected, rtol=0, atol=0)
    torch_ext.clear_cache()
    torch.testing.assert_close(run(weight, 2, 1, 5, 1), expected, rtol=0, atol=0)
