"""Every way to write a matrix multiplication runs on our kernels."""

import copy
import math
import random

import pytest
import torch
from networks import Lambda, assert_same_behaviour, operators_run, stages_run
from support import assert_near, scripted
from torch import nn

from torch_ext import optimize, quantize, report
from torch_ext._library import native

THEIRS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::einsum", "aten::matmul"}
X, OTHER = torch.randn(2, 5, 16), torch.randn(3, 7, 16)
FORMS = {"copy": lambda model: optimize(model, (X,)), "in place": lambda m: optimize(copy.deepcopy(m), inplace=True)}
each_form = pytest.mark.parametrize("form", FORMS)
pytestmark = pytest.mark.usefixtures("no_grad")


def around(function, **modules):
    model = Lambda(lambda self, x: function(self, self.a(x)), a=nn.Linear(16, 16), **modules)
    model.w, model.b = nn.Parameter(torch.randn(16, 24) / 4), nn.Parameter(torch.randn(24))
    return model


def flattened(m, y):
    return torch.addmm(m.b, y.view(-1, 16), m.w).view(*y.shape[:2], 24)


def heads(y):
    return y.unflatten(2, (4, 4))


PRODUCTS = {
    "x @ W": lambda m, y: (y @ m.w + m.b).relu(),
    "x @ W.T": lambda m, y: y @ m.a.weight.T,
    "a vector @ W": lambda m, y: y[0, 0] @ m.w,
    "four dimensions @ W": lambda m, y: heads(y) @ m.w[:4],
    "addmm": flattened,
    "a scaled addmm": lambda m, y: torch.addmm(m.b, y[0], m.w, beta=0.5, alpha=2),
    "addmm that ignores a NaN": lambda m, y: torch.addmm(m.b * math.nan, y[0], m.w, beta=0),
    "mm": lambda m, y: torch.mm(y[0], y[1].T),
    "W @ x": lambda m, y: m.w.T @ y[0].T,
    "a batch @ a matrix": lambda m, y: y @ y[0].T,
    "baddbmm": lambda m, y: torch.baddbmm(y[:, :, :1], y, y.mT, beta=-1, alpha=0.25),
    "einsum with W": lambda m, y: torch.einsum("...i,io->o...", y, m.w),
    "einsum with W first": lambda m, y: torch.einsum("oi,bti", m.w.T, y),
    "einsum into heads": lambda m, y: torch.einsum("btd,dhk->bthk", y, m.w.view(16, 3, 8)),
    "einsum out of heads": lambda m, y: torch.einsum("bthk,hko->bto", heads(y), m.w.view(4, 4, 24)),
}


@each_form
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_product_is_ours(form, product):
    model = around(PRODUCTS[product])
    fast = FORMS[form](model)
    for runner in (fast, *(scripted(fast) if form == "copy" else ())):
        for x in (X, OTHER):
            assert_same_behaviour(runner, model, x)
            assert runner(x).stride() == model(x).stride()
    assert not THEIRS & set(operators_run(fast, X))
    assert report(fast).startswith("100%")


def writes_afterwards(m, y):
    before = flattened(m, y), torch.einsum("btd,bsd->sbt", y, y)
    y[:, 0].mul_(2)
    return *before, (y @ m.w).add_(1)[0], y


@each_form
def test_a_later_write_to_an_operand_leaves_the_product_alone(form):
    model = around(writes_afterwards)
    assert_same_behaviour(FORMS[form](model), model, OTHER)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
def test_a_product_of_inputs_takes_another_dtype(dtype):
    model = Lambda(lambda self, x: (torch.einsum("btd,bsd->bts", x, x), x[0] @ x[1].T))
    assert_same_behaviour(optimize(model, (X,)), model, (X * 4).to(dtype), ours=False)


@pytest.mark.parametrize("shape", [(0, 5, 16), (2, 0, 16), (1, 1, 16)])
def test_a_linear_layer_takes_no_rows_and_one(shape):
    model, x = around(lambda m, y: heads(y) @ m.w[:4] + m.b), torch.randn(shape)
    assert_near(optimize(model, (X,))(x), model(x), 1e-5)


def tanh_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def einsum_attention(m, y):
    weights = (torch.einsum("bihd,bjhd->bhij", heads(y), heads(y)) / 2).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, heads(y)).flatten(2) @ m.w


ONE_CALL = {
    "addmm and a GELU": (lambda m, y: tanh_gelu(flattened(m, y)), 2),
    "attention as einsums": (einsum_attention, 3),
    "batch norm between reshapes": (lambda m, y: m.norm(y.flatten(0, 1)).reshape_as(y).relu() @ m.w, 2),
}


@each_form
@pytest.mark.parametrize("name", ONE_CALL)
def test_the_views_around_it_cost_no_return_to_pytorch(form, name):
    function, stages = ONE_CALL[name]
    model = around(function, norm=nn.BatchNorm1d(16))
    fast = FORMS[form](model)
    for x in (X, OTHER):
        assert_same_behaviour(fast, model, x)
    assert operators_run(fast, X).count("torch_ext::run_program") == 1
    assert len(stages_run(fast, X)) == stages


def test_a_formula_that_is_nearly_gelu_keeps_its_values():
    model = around(lambda m, x: 0.5 * x * (1.0 + torch.tanh(0.79 * (x + 0.044715 * x**3))))
    assert_same_behaviour(optimize(model, (X,)), model, X)


def test_the_matrix_is_stored_once():
    model = around(flattened)
    fast = optimize(model, (X,))
    (name,) = [name for name, value in fast.state_dict().items() if value.shape in ((16, 24), (24, 16))]
    assert torch.equal(fast.state_dict()[name], model.w.T)
    assert_near(torch.export.export(fast, (X,)).module()(X), model(X), 1e-5)
    assert_near(quantize(model, [X], progress=False)(X), model(X), 0.1)


def test_a_write_to_the_matrix_is_followed():
    model = around(flattened)
    fast = FORMS["in place"](model)
    fast(X)
    for each in (model, fast):
        each.w.data[3, 4] = 9
    assert_same_behaviour(fast, model, X)


def test_the_view_that_each_call_takes_does_not_make_it_read_the_matrix():
    weight, program = (
        torch.randn(16, 24),
        "torch_ext program 2\ninput\nlinear inputs=0 weight=0\noutput inputs=1 planar=0",
    )
    before = native.bytes_read_for_other_holders()
    torch.ops.torch_ext.run_program(program, [X], [weight.t()])
    assert native.bytes_read_for_other_holders() == before
    array = (weight := weight.clone()).numpy()
    for value in (1, 2):
        array[3] = value
        assert_near(torch.ops.torch_ext.run_program(program, [X], [weight.t()])[0], X @ weight)


@pytest.mark.parametrize("seed", range(6))
def test_random_einsums_have_pytorchs_values(seed):
    """Some broadcast, take a diagonal or sum one operand alone, and so stay in PyTorch."""
    rng, cases = random.Random(seed), []
    sizes = dict(zip("abcDE", rng.sample(range(1, 6), 5), strict=True))
    for _ in range(25):
        draw = rng.choices if rng.random() < 0.1 else rng.sample
        terms = ["".join(draw(list(sizes), k=rng.randint(1, 4))) for _ in range(2)]
        labels = sorted(set("".join(terms)))
        result = [each for each in labels if rng.random() < (0.5 if all(each in term for term in terms) else 0.95)]
        leading = [rng.choice([[], [], [2], [3, 2]]) for _ in terms]
        shapes = [
            [*own, *(1 if rng.random() < 0.05 and len(set(term)) == len(term) else sizes[each] for each in term)]
            for own, term in zip(leading, terms, strict=True)
        ]
        equation = ",".join("..." * bool(own) + term for own, term in zip(leading, terms, strict=True))
        equation += rng.choice(["", "->" + "..." * any(leading) + "".join(rng.sample(result, len(result)))])
        cases.append((equation, [torch.randn(shape) if rng.random() < 0.2 else shape for shape in shapes]))

    def products(self, x):
        y = self.a(x)
        operand = lambda each, start: each if torch.is_tensor(each) else y[start : start + math.prod(each)].view(each)  # noqa: E731
        return [torch.einsum(equation, operand(a, 0), operand(b, 7)) for equation, (a, b) in cases]

    model, x = Lambda(products, a=nn.Linear(4, 4000)), torch.randn(4)
    fast = optimize(model, (x,))
    for actual, expected in zip(fast(x), model(x), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert "torch_ext::matmul" in operators_run(fast, x)
