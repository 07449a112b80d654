"""A sample of everything that is small enough for an emulator. `make test-arm` runs it."""

import random

import cases
import pytest
import torch
from networks import Tiny, assert_same_behaviour, ready
from random_glue import check_random_glue
from random_programs import check_random_program
from test_generation import prompt, tiny

from torch_ext import optimize, quantize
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
    assert_same_behaviour(quantize(model, [x], progress=False), model, x, tolerance=0.1)


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "float32"), (torch.float16, "int8")])
def test_a_decoder(dtype, precision):
    model = tiny("llama", dtype)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = optimize(model, inplace=True, precision=precision, fallback="error").generate(
        **prompt(model, length=11), **options
    )
    wide = tiny("llama")
    wide.load_state_dict(model.state_dict())
    actual, expected = torch.stack(result.logits, 1), wide(result.sequences).logits[:, -4:-1]
    assert (actual - expected).norm() < (0.05 if precision == "int8" else 0.01) * expected.norm()
