"""`quantize` checks its result with its default settings, and never passes a wrong one on in silence."""

import collections
import copy
import dataclasses
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from networks import Lambda, on_our_kernels, ready
from support import assert_same
from torch import nn

import torch_ext

both_forms = pytest.mark.parametrize("inplace", [False, True])
pytestmark = [pytest.mark.filterwarnings("ignore:quantize"), pytest.mark.usefixtures("no_grad")]


def quantized(model, batches, **options):
    return torch_ext.quantize(copy.deepcopy(model), batches, progress=False, **options)


def error(small, model, *inputs, pick=lambda result: result):
    with on_our_kernels():
        actual = pick(small(*inputs))
    expected = pick(model(*inputs))
    return float((actual - expected).norm() / expected.norm())


def network():
    return ready(nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3)))


def images(count=5):
    return list(torch.randn(count, 4, 32, 9, 9))


def with_a_large_channel():
    model, data = network(), images()
    model[0].weight[:, 0] /= 100
    for x in data:
        x[:, 0] *= 100
    return model, [(x,) for x in data]


def with_an_offset():
    model, data = network(), [x + 100 for x in images()]
    model[1].momentum = 1.0
    model.train()(data[0])
    return model.eval(), [(x,) for x in data]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1)

    def forward(self, x, keep):
        maps = self.second(self.first(x).relu())
        return self.last(F.max_pool2d(maps + torch.zeros_like(maps).masked_fill(~keep, -1e4), (1, 9)))


def with_a_mask():
    return Masked().eval(), [(x, torch.arange(9) < torch.randint(3, 9, (4, 1, 1, 1))) for x in images()]


@both_forms
@pytest.mark.parametrize("case", [with_a_large_channel, with_an_offset, with_a_mask])
def test_the_result_is_within_the_default_bound(case, inplace):
    model, data = case()
    small = quantized(model, data[:4], inplace=inplace)
    assert error(small, model, *data[4]) < 0.05
    assert "Moved to int16" in torch_ext.report(small) and "The largest error" in torch_ext.report(small)


def test_noise_that_the_model_adds_moves_no_layer():
    model = Lambda(lambda self, x: (y := self.net(x)) + torch.randn_like(y), net=network())
    assert "Moved to" not in quantized(model, images()).report


@dataclasses.dataclass
class Result:
    y: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda y: collections.UserDict(y=y), lambda result: result["y"]),
        (lambda y: collections.UserList([{"y": y}]), lambda result: result[0]["y"]),
        (Result, lambda result: result.y),
    ],
)
@both_forms
def test_max_error_holds_for_any_container(wrap, pick, inplace):
    model, data = Lambda(lambda self, x: wrap(self.net(x)), net=network()), images()
    assert error(quantized(model, data, max_error=2e-3, inplace=inplace), model, data[1], pick=pick) <= 2e-3


def test_max_error_holds_for_a_model_that_adds_its_results_to_its_argument():
    def forward(self, features):
        features["y"] = self.net(features["x"])
        return features

    model, data = Lambda(forward, net=network()), [(collections.UserDict(x=x),) for x in images()]
    small = quantized(model, data, max_error=2e-3, inplace=True)
    assert error(small, model, *data[1], pick=lambda result: result["y"]) <= 2e-3


@both_forms
def test_a_result_without_tensors_is_refused(inplace):
    with pytest.raises(ValueError, match="returns no tensor"):
        quantized(Lambda(lambda self, x: self.net(x).sum((2, 3)).tolist(), net=network()), images(), inplace=inplace)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_raises_or_reaches_the_output(value, target):
    model, x = network(), images()[0]
    small, in_place = quantized(model, [x]), quantized(model, [x], inplace=True)
    clean = small(x)
    for place in (0, 40, -1):
        spoilt = x.clone()
        spoilt.view(-1)[place] = value
        for each in (spoilt, spoilt.contiguous(memory_format=torch.channels_last)):
            with pytest.raises(RuntimeError, match="a NaN or an infinity"):
                small(each)
        assert torch.equal(in_place(spoilt).isfinite(), model(spoilt).isfinite())
    assert_same(small(x), clean)


def runs_in_int8(model, x):
    native = torch_ext._native
    native.start_timing()
    model(x)
    return any(stage.kind.startswith("int8") for stage in native.stop_timing())


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_never_meet_the_old_ranges(duplicate, assign):
    model, other, data = network(), network(), images()
    other[0].weight.mul_(5)
    small = duplicate(quantized(model, data, inplace=True))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert runs_in_int8(small, data[0])
    small.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    with pytest.warns(UserWarning, match="call quantize again"):
        assert error(small, other, data[0]) < 2e-3
    assert "weights have changed" in torch_ext.report(small)
    small.load_state_dict(model.state_dict())
    assert runs_in_int8(small, data[0])


def test_new_weights_in_one_graph_reach_the_next():
    model = Lambda(lambda self, x: self.b(y) if (y := self.a(x)).std() > 0 else y, a=network(), b=network())
    data = [torch.randn(2, 32, 12, 12) for _ in range(3)]
    small = quantized(model, data, inplace=True)
    small(data[0])
    for each in (small, model):
        each.a[3].weight.mul_(20)
    with pytest.warns(UserWarning, match="call quantize again"):
        assert error(small, model, data[0]) < 2e-3


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.a, self.b = nn.Embedding(10, 64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, t=None):
        return self.b((self.a(x) if t is None else self.a(x) + 4 * self.steps(t)).relu())


class ByClass(Conditional):
    def forward(self, x, labels=None):
        return super().forward(x, labels)


class WithLoss(Conditional):
    def forward(self, x, labels=None):
        y = super().forward(x)
        return y if labels is None else F.cross_entropy(y, labels)


@both_forms
@pytest.mark.parametrize(("make", "inputs"), [(Conditional, 2), (ByClass, 2), (WithLoss, 1)])
def test_an_optional_input_is_told_from_a_label(make, inputs, inplace):
    model, data = make().eval(), [(torch.randn(16, 64), torch.randint(10, (16,))) for _ in range(6)]
    named = [dict(zip(("x", "t" if make is Conditional else "labels"), each, strict=True)) for each in data]
    for batches in (data, named):
        assert error(quantized(model, batches, inplace=inplace), model, *data[0][:inputs]) < 0.03


@both_forms
@pytest.mark.parametrize("dim", [0, 2])
def test_batches_may_differ_in_a_size_that_forward_turns_into_an_int(inplace, dim):
    model = Lambda(lambda self, x: self.net(x.reshape([int(n) if i == dim else n for i, n in enumerate(x.shape)])))
    model.net, data = network(), [torch.randn(size, 32, 5 + size, 9) for size in (2, 5, 3, 1)]
    data = [x[:, :, :6] for x in data] if dim == 0 else data
    small = quantized(model, data, inplace=inplace)
    assert runs_in_int8(small, data[0])
    assert all(error(small, model, x) < 0.05 for x in data)
