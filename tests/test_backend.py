"""The torch.compile backend never serves old weights."""

import gc

import pytest
import torch
import torch.nn.functional as F
from networks import ATEN_KERNELS, Lambda, Tiny, assert_same_behaviour, on_our_kernels, operators_run, ready
from support import assert_near
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

X = torch.randn(4, 3, 12, 12)
pytestmark = pytest.mark.filterwarnings("error:torch_ext")  # such as that a graph stays in PyTorch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def small():
    return ready(nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Conv2d(64, 32, 1)))


def test_it_follows_sizes_and_gives_the_gradient():
    model = ready(Tiny())
    compiled = torch.compile(model, backend="torch_ext")
    for x in (X, torch.randn(3, 3, 45, 38), torch.randn(4, 3, 50, 21)):
        assert_same_behaviour(compiled, model, x)
        assert not ATEN_KERNELS & set(operators_run(compiled, x))
    with on_our_kernels():
        actual = compiled(X)
    for pair in zip(*(torch.autograd.grad(y.sum(), list(model.parameters())) for y in (actual, model(X))), strict=True):
        assert_near(*pair, 1e-5)


def train_step(model):
    with torch.enable_grad():
        model(X).square().sum().backward()
    for parameter in model.parameters():  # only one element moves
        parameter.grad.view(-1)[:5] = 0
        parameter.grad.view(-1)[6:] = 0
    torch.optim.SGD([model[2].weight], 1.0, fused=True).step()


CHANGES = {
    "statistics": lambda model: (model.train()(X * 4 + 2), model.eval()),
    "a fused optimizer": train_step,
    "a state_dict": lambda model: model.load_state_dict(small().state_dict()),
    "one element": lambda model: model[2].weight[3, 5].fill_(50),
    "all of .data": lambda model: model[2].weight.data.mul_(2),
    "part of .data": lambda model: model[2].weight.data[3, 5].fill_(50),
    "a new parameter": lambda model: setattr(model[2], "weight", nn.Parameter(torch.randn(32, 64, 1, 1))),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_it_sees_a_change_by(change):
    model = small()
    compiled = torch.compile(model, backend="torch_ext")
    before = compiled(X)
    CHANGES[change](model)
    assert_same_behaviour(compiled, model, X)
    assert not torch.allclose(before, model(X), atol=1e-2)


@pytest.mark.parametrize("change", ["a state_dict", "one element"])
@torch.inference_mode()
def test_it_sees_changes_to_inference_tensors(change):
    model = small()
    compiled = torch.compile(model, backend="torch_ext")
    compiled(X)
    CHANGES[change](model)
    assert_same_behaviour(compiled, model, X)


@pytest.mark.parametrize("wrap", [lambda weight: weight, nn.Parameter])
@torch.no_grad()
def test_a_weight_that_arrives_as_an_input(wrap):
    compiled, weight = torch.compile(F.conv2d, backend="torch_ext"), wrap(torch.randn(64, 3, 5, 5))
    for _ in range(3):
        assert_near(compiled(X, weight), F.conv2d(X, weight), 1e-5)
        (weight if isinstance(weight, nn.Parameter) else weight.data)[7, 1, 2] += 5


def test_modules_of_one_class_keep_their_own_weights_and_take_them_along():
    models = [small(), small()]
    for model in models * 2:
        assert_same_behaviour(torch.compile(model, backend="torch_ext"), model, X)
    storage = StorageWeakRef(model[2].weight.untyped_storage())
    del models, model
    gc.collect()
    assert storage.expired()


def test_a_write_to_an_input_beside_sizes_that_are_inputs_too():
    model = Lambda(lambda self, x: self.a(x.relu_().view_as(x)) * x.size(-1), a=nn.Conv2d(3, 3, 1))
    compiled = torch.compile(model, backend="torch_ext", dynamic=True)
    assert_same_behaviour(compiled, model, torch.randn(2, 3, 5, 6))


def test_outputs_lie_as_the_real_kernels_leave_them():
    model = Lambda(lambda self, x: self.norm(self.a(x)), a=nn.Conv2d(3, 4, 1), norm=nn.GroupNorm(2, 4))
    x = torch.randn(2, 3, 5, 6).contiguous(memory_format=torch.channels_last)
    assert torch.compile(model, backend="torch_ext")(x).stride() == model(x).stride()


def test_a_write_to_a_contiguous_copy_leaves_its_source():
    model = Lambda(lambda self, x: ((y := self.norm(x)).contiguous().relu_(), y), norm=nn.GroupNorm(1, 4))
    x = torch.randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    assert_same_behaviour(torch.compile(model, backend="torch_ext"), model, x)


def test_the_backend_can_refuse_to_fall_back():
    options = {"backend": "torch_ext", "options": {"fallback": "error"}}
    layer, x = torch.nn.Linear(8, 8).eval(), torch.randn(2, 8)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(layer, **options)(x), layer(x))
        with pytest.raises(RuntimeError, match=r"would run in PyTorch.*float64"):
            torch.compile(torch.nn.Sequential(layer.double()), **options)(x.double())
        with torch.autocast("cpu"), pytest.raises(RuntimeError, match=r"would run in PyTorch.*autocast"):
            torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 4)), **options)(x)
