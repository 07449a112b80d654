"""What a graph took from its example is checked in each call, or else not relied on."""

import io

import pytest
import torch
import torch.nn.functional as F
from networks import Lambda, assert_same_behaviour, on_our_kernels, operators_run
from support import as_saved, assert_near, scripted, traced
from torch import nn

from torch_ext import optimize

X = torch.randn(2, 3, 10, 10)
BYTES = torch.randint(256, (2, 3, 10, 10), dtype=torch.uint8)


def with_conv(function, **others):
    return Lambda(function, a=nn.Conv2d(3, 8, 3, padding=1), **others)


def saved_forms(fast, example):
    file = io.BytesIO()
    torch.export.save(torch.export.export(fast, (example,)), file)
    return [fast, *scripted(fast), *traced(fast, example), torch.export.load(file).module()]


def test_a_cast_that_the_example_did_not_need_stays():
    model = with_conv(lambda self, x: self.a(x.float() - 100))
    for runner in saved_forms(optimize(model, (X,)), X)[:-1]:  # an export pins every dtype
        assert_same_behaviour(runner, model, BYTES)


def test_a_branch_on_the_dtype_refuses_the_other_path():
    model = with_conv(lambda self, x: self.a(x / 255 if x.dtype == torch.uint8 else x.float()))
    fast = optimize(model, (torch.zeros_like(X),))
    assert_same_behaviour(fast, model, X.double())
    for runner in saved_forms(fast, X):
        with pytest.raises(RuntimeError, match=r"dtype"):
            runner(BYTES)


@pytest.mark.parametrize("ask", [lambda ids: ids, lambda ids: ids + torch.arange(5, dtype=ids.dtype)])
def test_int32_ids_work_after_an_int64_example(ask):
    model = Lambda(lambda self, x: self.out(self.embed(ask(x))), embed=nn.Embedding(20, 8), out=nn.Linear(8, 4))
    ids = torch.randint(10, (2, 5))
    assert_same_behaviour(optimize(model, (ids,)), model, ids.int())


def test_another_rank_is_refused():
    with pytest.raises(RuntimeError, match="was optimized for"):
        optimize(with_conv(lambda self, x: self.a(x).sum(1)), (X,))(X[0])


def test_a_size_is_an_int_to_the_model():
    model = with_conv(lambda self, x: self.a(x) * (x.size(3) if isinstance(x.size(3), int) else 10))
    assert_same_behaviour(optimize(model, (X,)), model, torch.randn(1, 3, 5, 14))


def test_a_size_that_escaped_the_guards_is_fixed_and_the_others_stay_free():
    model = with_conv(lambda self, x: self.a(x) * (x.size(3) if type(x.size(3)) is int else 10))
    fast = optimize(model, (X,))
    assert_same_behaviour(fast, model, torch.randn(3, 3, 5, 10))
    with pytest.raises(RuntimeError, match=r"\[any, 3, any, 10\]"):
        as_saved(fast)(torch.randn(2, 3, 10, 11))


def test_a_squeeze_may_drop_the_batch():
    model = with_conv(lambda self, x: self.b(self.a(x).squeeze()).mean((-1, -2)), b=nn.Conv2d(8, 4, 1))
    assert_same_behaviour(optimize(model, (X,)), model, X[:1])


LOOKALIKES = {
    "a tensor as a bound": lambda self, x: self.a(x).clamp(max=self.a.bias[:, None, None]),
    "one number in a tensor as a bound": lambda self, x: self.a(x).clamp_min(self.a.bias[0]),
    "bounds that cross": lambda self, x: self.a(x).clamp(1, -1),
    "a power in place": lambda self, x: self.a(x).pow_(2) + (self.a.bias + 3).pow_(0.5)[:, None, None],
    "a comparison in place": lambda self, x: self.a(x).gt_(0.3) * 0.5,
    "an add in place of a wider dtype": lambda self, x: self.a(x).add_(x[:, :1].double()),
    "arange in floats": lambda self, x: self.a(x) * torch.arange(0, x.size(3), 1.0).softmax(0),
    "arange in halves": lambda self, x: self.a(x) * torch.arange(0, x.size(3), 0.5)[::2],
    "linspace": lambda self, x: self.a(x) + torch.linspace(-1, 2, x.size(3)),
    "view_as": lambda self, x: self.a(x).view_as(torch.empty(x.size(0), 2, 4, *x.shape[2:])),
    "a view as integers": lambda self, x: (self.a(x).view(torch.int16)[..., 1::2] < 0).float().mean(),
    "a view as complex numbers": lambda self, x: torch.view_as_complex(self.a(x).view(x.size(0), -1, 2)).abs(),
    "an add of booleans": lambda self, x: self.a(x) * ((x[:, :1] > 0) + (x[:, 1:2] > 0)),
    "a boolean added to a layer": lambda self, x: self.a(x) + True,
    "a division that rounds": lambda self, x: torch.div(self.a(x), 0.7, rounding_mode="floor").mean(),
    "a division by zero": lambda self, x: self.a(x) / 0,
    "a mean in another dtype": lambda self, x: self.a(x).mean((2, 3), dtype=torch.float64),
    "statistics of the batch": lambda self, x: F.batch_norm(self.a(x), None, None, training=True),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_an_operator_is_not_taken_for_its_lookalike(name):
    model = with_conv(LOOKALIKES[name])
    fast = optimize(model, (X,))
    assert fast.report.startswith("The model runs as one graph")
    assert_same_behaviour(fast, model, torch.randn(3, 3, 7, 12))


def test_a_sparse_buffer():
    model = with_conv(lambda self, x: torch.sparse.mm(self.graph, self.a(x).mean((2, 3)).T))
    model.register_buffer("graph", torch.randn(8, 8).relu().to_sparse())
    fast, x = optimize(model, (X,)), torch.randn(3, 3, 7, 12)
    assert_same_behaviour(fast, model, x)
    assert "aten::convolution" not in operators_run(fast, x)


def test_the_report_gives_the_reason_that_a_pass_had():
    def unfusable(self, x):
        y = self.a(x)
        return self.pool(F.pad(y.div(y.exp(), rounding_mode="trunc"), (1, 1, 1, 1), "circular"))

    report = optimize(with_conv(unfusable, pool=nn.AvgPool2d(2, divisor_override=3)), (X,)).report
    for line in (
        "div: it rounds towards zero",
        "pad: it mirrors or repeats its border",
        "avg_pool2d: it overrides the divisor",
    ):
        assert line in report


@pytest.mark.parametrize("product", [torch.matmul, lambda a, b: torch.bmm(a[0], b[0])])
def test_products_of_batches_run_on_our_kernel(product):
    model = with_conv(lambda self, x: product(y := self.a(x), y.mT))
    fast = optimize(model, (X,))
    assert_same_behaviour(fast, model, X)
    run = operators_run(fast, X)
    assert "torch_ext::matmul" in run and "aten::bmm" not in run


def test_a_cast_after_a_pool_is_kept_for_other_dtypes():
    model = Lambda(lambda self, x: self.pool(x).float(), pool=nn.MaxPool2d(2))
    assert_same_behaviour(optimize(model, (X,)), model, X.double())


def test_a_size_that_follows_from_a_reinterpreted_dtype_is_checked():
    model = Lambda(lambda self, x: x * x.view(torch.int16).size(-1))
    with pytest.raises(RuntimeError, match="was optimized for"):
        optimize(model, (X,))(X.double())


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.norm(x) * (x.size(0) if type(x.size(0)) is int else 2),
        lambda self, x: self.norm(x).squeeze()[:, :6],
    ],
)
def test_a_batch_that_changes_the_path_unseen_is_still_right(forward):
    model = Lambda(forward, norm=nn.GroupNorm(1, 3))
    fast = optimize(model, (X,))
    with on_our_kernels():
        for x in (torch.randn(batch, 3, 9, 9) for batch in (1, 2, 3)):
            assert_near(fast(x), model(x).detach(), 1e-5)


def test_a_model_that_asks_whether_two_arguments_are_one_gets_its_own_answer():
    model = Lambda(lambda m, pair: m.a(pair[0]) + (pair[0] is pair[1]), a=nn.Linear(8, 8))
    x, y = torch.randn(2, 3, 8)
    for example in ((x, x), (x, y)):
        fast = optimize(model, (example,))
        assert_same_behaviour(fast, model, (x, x))
        assert_same_behaviour(fast, model, (x, y))


def test_a_model_that_asks_for_a_storage_offset_gets_its_own_answer():
    model, rows = Lambda(lambda m, x: m.a(x) + x.storage_offset(), a=nn.Linear(8, 8)), torch.randn(5, 8)
    assert_same_behaviour(optimize(model, (rows[:3],)), model, rows[2:])


@pytest.mark.parametrize(
    ("asked", "layout"),
    [(lambda x: x[:, :1], torch.contiguous_format), (lambda x: x[0, 0, 0], torch.channels_last)],
    ids=["alone", "with another layout"],
)
def test_a_dtype_that_spares_a_copy_hides_no_branch_on_strides(asked, layout):
    model = with_conv(lambda m, x: m.a(x.float()) + asked(x).double().is_contiguous())
    fast = as_saved(optimize(model, (X,)))
    for x in (X.contiguous(memory_format=layout), BYTES):
        assert_near(fast(x), model(x).detach(), 1e-5)
    with pytest.raises(RuntimeError, match="was optimized for"):
        fast(X.double().contiguous(memory_format=layout))


def test_a_batch_of_one_hides_no_branch_on_strides():
    model = Lambda(lambda m, x: m.a(x) + x.is_contiguous(), a=nn.Linear(8, 8))
    fast = as_saved(optimize(model, (torch.randn(1, 8),)))
    assert_same_behaviour(fast, model, torch.randn(3, 8))
    for other in (torch.randn(8, 3).t(), torch.randn(3, 16)[:, :8]):
        with pytest.raises(RuntimeError, match="was optimized for"):
            fast(other)
