"""`precision="int8"`, which needs no calibration."""

import copy
import io
import math

import pytest
import torch
from networks import Lambda, on_our_kernels, stages_run
from support import as_saved, assert_same
from torch import nn

from torch_ext import optimize, quantize, report
from torch_ext._library import native
from torch_ext._passes import rotated_int8

pytestmark = pytest.mark.usefixtures("no_grad")


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def int8(model, x):
    return optimize(model.eval(), (x,), precision="int8")


@pytest.fixture(scope="module", params=[(16, 1), (33, 50), (64, 17), (200, 130), (2100, 40)], ids=str)
def layer(request):
    plain = nn.Linear(*request.param).eval()
    return plain, int8(plain, torch.randn(2, plain.in_features))


@pytest.mark.parametrize("side", ["before", "after"])
def test_any_width_is_accurate_and_no_bit_depends_on_other_rows_or_on_threads(target, layer, side):
    plain, fast = layer
    x = torch.randn(70, plain.in_features) * torch.logspace(-12, 12, 70)[:, None]
    native.guard_outputs(side)
    try:
        whole = fast(x)
        assert (
            error(whole / x.norm(dim=1, keepdim=True).clamp(min=1), plain(x) / x.norm(dim=1, keepdim=True).clamp(min=1))
            < 0.02
        )
        for threads, count in ((1, 70), (3, 70), (2, 1), (2, 3), (5, 8), (2, 9)):
            torch.set_num_threads(threads)
            assert_same(fast(x[-count:]), whole[-count:])
    finally:
        native.guard_outputs("")


@pytest.mark.parametrize("rows", [4, 20])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_reaches_exactly_its_own_row(target, layer, rows, value):
    plain, fast = layer
    x = torch.randn(rows, plain.in_features)
    clean, x[2, -1] = fast(x), value
    spoiled = fast(x)
    assert not spoiled[2].isfinite().any()
    assert_same(spoiled[torch.arange(rows) != 2], clean[torch.arange(rows) != 2])


@pytest.mark.parametrize("rows", [1, 12])
def test_the_largest_sums_do_not_saturate(target, rows, monkeypatch):
    monkeypatch.setattr(rotated_int8, "GROUP_NORM", math.inf)  # as in a file whose weights had no such bound
    plain, x = nn.Linear(65536, 2, bias=False), torch.zeros(rows, 65536)
    x[:, ::64] = 1  # each value of the rotated row is then its largest
    plain.weight.copy_(torch.stack([x[0], -x[0]]))
    assert error(int8(plain, x)(x), plain(x)) < 1e-5


@pytest.mark.parametrize("blocks", [1, 12, 1024])
def test_rows_that_are_parallel_to_the_weights_overflow_no_sum(target, blocks):
    """Those reach Cauchy and Schwarz's bound. The fewer values a rotated block has, the larger its pairs are."""
    kept = torch.rand(24, 64) < torch.logspace(-1.2, 0, 24)[:, None]
    rotated = (torch.rand(24, 64) ** torch.linspace(2, 0, 24)[:, None] * kept).index_fill(1, torch.tensor([0, 8]), 1)
    x = (torch.cat([rotated, -rotated]) @ rotated_int8.rotation().T).repeat(1, blocks)
    plain = nn.Linear(x.size(1), len(x), bias=False)
    plain.weight.copy_(x)
    fast = int8(plain, x)
    assert error(fast(x).diagonal(), plain(x).diagonal()) < 0.02
    assert_same(fast(x), torch.cat([fast(rows) for rows in x.split(3)]))  # a few rows are summed in 32 bits


@pytest.mark.parametrize(
    "spoil", [lambda x: x.index_fill(1, torch.tensor(5), 60), lambda x: x + 3], ids=["outlier", "offset"]
)
def test_an_outlier_or_an_offset_costs_little(target, spoil):
    plain, x = nn.Linear(256, 64), spoil(torch.randn(16, 256))
    assert error(int8(plain, x)(x), plain(x)) < 0.02


@pytest.mark.parametrize("rows", [3, 20])
def test_a_gated_product_gets_more_than_one_8_bit_scale(target, rows):
    model = Lambda(lambda m, x: m.b(x.relu() * x), b=nn.Linear(128, 30, bias=False))
    model.b.weight[:, :64] = 0
    x = torch.randn(rows, 128).index_fill(1, torch.tensor(5), 20)  # one scale would be spent on the first block
    assert error(int8(model, x)(x), model(x)) < 0.02


def test_layers_with_the_same_integers_keep_their_own_scales(target):
    model = Lambda(lambda m, x: torch.cat([m.a(x), m.b(x)]), a=nn.Linear(64, 24), b=nn.Linear(64, 24))
    model.b.weight.copy_(model.a.weight * 4)
    plain, x = copy.deepcopy(model), torch.randn(12, 64)
    assert error(optimize(model, inplace=True, precision="int8")(x), plain(x)) < 0.02
    fast = int8(plain.a, x)
    before = fast(x) - plain.a.bias
    next(value for key, value in fast.state_dict().items() if key.endswith("weight_scale")).mul_(2)
    assert error(fast(x) - plain.a.bias, 2 * before) < 1e-5


def language_model(dtype=torch.float32):
    layers = (
        nn.Embedding(900, 128),
        nn.Linear(128, 256),
        nn.GELU(),
        nn.Linear(256, 128),
        nn.Linear(128, 900, bias=False),
    )
    layers[-1].weight = layers[0].weight
    return nn.Sequential(*layers).to(dtype).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["copy", "in place", "backend"])
@pytest.mark.usefixtures("fresh_dynamo")
def test_every_form_from_every_dtype(form, dtype):
    model, ids = language_model(dtype), torch.randint(900, (2, 9))
    before = copy.deepcopy(model)
    if form == "backend":
        fast = torch.compile(model, backend="torch_ext", options={"precision": "int8"})
    else:
        fast = optimize(model, (ids,), inplace=form == "in place", precision="int8")
    with on_our_kernels():
        assert fast(ids).dtype == dtype and error(fast(ids), copy.deepcopy(before).float()(ids)) < 0.03
    assert [algorithm for _, algorithm in stages_run(fast, ids)].count("rotated int8 gemm") == 3
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_a_saved_copy_is_small_and_needs_no_original():
    model, ids = language_model(), torch.randint(900, (2, 9))
    fast, sizes = int8(model, ids), []
    for each in (model, fast):
        torch.save(each, file := io.BytesIO())
        sizes.append(file.tell())
    assert sizes[1] < 0.3 * sizes[0]
    fresh = int8(language_model(), ids)
    fresh.load_state_dict(fast.state_dict())
    for other in (fresh, as_saved(fast), torch.export.export(fast, (ids,)).module()):
        assert_same(other(ids), fast(ids))


def test_a_linear_layer_on_an_image_and_its_epilogue():
    model = Lambda(lambda m, x: (y := m.a(x).permute(0, 2, 3, 1)) + m.b(y), a=nn.Conv2d(3, 24, 1), b=nn.Linear(24, 24))
    fast = int8(model, x := torch.randn(2, 3, 5, 6))
    assert "b: int8_linear + add" in fast.report and error(fast(x), model(x)) < 0.02


def test_max_error_may_choose_it():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()
    data = [torch.randn(32, 64) * torch.logspace(-1, 1, 32)[:, None] for _ in range(4)]
    assert "Moved to rotated int8" in report(quantize(model, data, max_error=0.02, progress=False))


class Library(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = language_model()[:4]

    def encode(self, texts):
        return torch.cat([self.body(torch.tensor([list(text.encode())])).mean(1) for text in texts]).numpy()

    def forward(self, ids):
        return self.body(ids)


@pytest.mark.parametrize("bound", [None, 0.002])
def test_quantize_takes_a_function_that_calls_the_model(bound):
    model, texts = Library().eval(), ["a few words", "and then some more"]
    expected = torch.tensor(model.encode(texts))
    assert quantize(model, lambda: model.encode(texts), inplace=True, max_error=bound, progress=False) is model
    with on_our_kernels():
        assert 1e-6 < error(torch.tensor(model.encode(texts)), expected) < (bound or 0.1)


def test_a_copy_calibrates_on_the_calls_that_a_function_makes():
    model, ids = Library().eval(), torch.randint(900, (4, 30))
    assert "quantized_linear" in quantize(model, lambda: model(ids), progress=False).report
    with pytest.raises(ValueError, match="inplace=True"):
        quantize(model, lambda: model.encode(["text"]))


@pytest.mark.parametrize("batches", [["text"], [["one", "two"]], [{"words": torch.ones(1)}]])
def test_a_batch_that_does_not_fit_shows_that_form(batches):
    with pytest.raises((TypeError, ValueError), match=r"lambda: model.encode\(texts\)"):
        quantize(Library().eval(), batches)
