"""A sample of everything that is small enough for an emulator. `make test-arm` runs it."""

import copy
import random

import cases
import pytest
import torch
from networks import Tiny, assert_same_behaviour, ready
from random_glue import check_random_glue
from random_programs import check_random_program
from test_generation import prompt, tiny

from torch_ext import optimize
from torch_ext._library import native

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_grad")]


@pytest.mark.parametrize("case", [*cases.ALL, check_random_program, check_random_glue])
def test_an_operator_matches_its_reference(case):
    rng = random.Random(case.__name__)
    for algorithm in native.algorithms() if case in cases.CONVOLUTIONS else ():
        native.force_algorithm(algorithm)
        case(rng)
    native.force_algorithm("")
    for _ in range(6):
        case(rng)


def test_a_convolutional_network():
    model, x = ready(Tiny()), torch.randn(2, 3, 24, 24)
    assert_same_behaviour(optimize(model, (x,)), model, x)


def test_a_decoder():
    model = tiny("llama", torch.bfloat16)
    model.config.num_hidden_layers = 1  # tracing is slow under emulation
    wide = copy.deepcopy(model).float()
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = optimize(model, inplace=True, fallback="error").generate(**prompt(model, length=11), **options)
    actual, expected = torch.stack(result.logits, 1), wide(result.sequences).logits[:, -4:-1]
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_linear_layer_in_16_and_8_bits(dtype):
    layer = torch.nn.Linear(200, 70).to(dtype).eval()
    for precision, bound in (("float32", 0.005), ("int8", 0.02)):
        fast = optimize(layer, (torch.randn(2, 200, dtype=dtype),), precision=precision)
        for x in (torch.randn(rows, 200, dtype=dtype) for rows in (1, 5, 30, 140)):
            expected = x.float() @ layer.weight.float().T + layer.bias
            assert (fast(x) - expected).norm() < bound * expected.norm()
