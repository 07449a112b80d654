"""Gradients through an optimized model are whole."""

import copy

import pytest
import torch
from networks import Lambda, on_our_kernels
from support import assert_near
from torch import nn

from torch_ext import optimize

X = torch.randn(4, 16)
pytestmark = pytest.mark.filterwarnings("ignore:torch_ext")


@pytest.fixture(params=["in place", "backend"])
def accelerated(request):
    torch.compiler.reset()
    if request.param == "backend":
        return lambda model: torch.compile(model, backend="torch_ext")
    return lambda model: optimize(model, inplace=True)


def compare(accelerated, function, gradients_of):
    model = Lambda(function, a=nn.Linear(16, 16), b=nn.Linear(16, 4))
    other = copy.deepcopy(model)
    for pair in zip(gradients_of(accelerated(other), other), gradients_of(model, model), strict=True):
        assert_near(*pair, 1e-5)


OUTPUTS = {
    "one from the other": lambda m, x: (m.b(h := m.a(x).relu()), h),
    "through a write": lambda m, x: ((z := m.b(x)).add_((h := m.a(x))[:, :4]) * 1 + z, h),
    "a view of the other": lambda m, x: ((h := m.a(x))[:, :4], h),
    "a view of the input": lambda m, x: (m.b(x), x.T),
    "apart": lambda m, x: (m.b(h := m.a(x)), h.tanh()),
}


@pytest.mark.parametrize("outputs", OUTPUTS)
def test_the_gradient_by_an_output_is_whole(accelerated, outputs):
    def gradients_of(runner, model):
        y, hidden = runner(x := X.clone().requires_grad_())
        return torch.autograd.grad(y.sum() + hidden.square().sum(), [hidden, x])

    compare(accelerated, OUTPUTS[outputs], gradients_of)


def test_a_frozen_blocks_result_may_be_added_to_its_input_in_place(accelerated):
    def gradients_of(runner, model):
        model.requires_grad_(False)
        hidden = (x := X.clone().requires_grad_()) * 1
        with on_our_kernels(runner is not model or hasattr(model, "_torch_ext")):
            hidden += runner(hidden)
        return torch.autograd.grad(hidden.sum(), x)

    compare(accelerated, lambda m, x: m.a(x), gradients_of)


def test_a_parameter_that_is_thawed_later_gets_its_gradient(accelerated):
    def gradients_of(runner, model):
        model.requires_grad_(False)
        for _ in range(2):
            assert not runner(X).requires_grad
        model.a.weight.requires_grad_()
        return torch.autograd.grad(runner(X).square().sum(), model.a.weight)

    compare(accelerated, lambda m, x: m.b(m.a(x).relu()), gradients_of)


def takes_its_own_gradient(m, x):
    with torch.enable_grad():
        return m.b(m.a(x))


def test_a_forward_that_turns_gradients_on_has_them(accelerated):
    def gradients_of(runner, model):
        with torch.no_grad():
            y = runner(X)
        return torch.autograd.grad(y, model.a.weight, torch.ones_like(y))

    compare(accelerated, takes_its_own_gradient, gradients_of)


def test_training_through_it_gives_the_same_weights(accelerated):
    def gradients_of(runner, model):
        optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            runner(X).square().mean().backward()
            optimizer.step()
        return [each.detach() for each in model.parameters()]

    compare(accelerated, lambda m, x: m.b(m.a(x).relu()), gradients_of)


def test_a_weight_that_changes_before_backward_raises(accelerated):
    model = Lambda(lambda m, x: m.a(x).tanh(), a=nn.Linear(16, 16))
    y = accelerated(model)(X)
    model.a.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="changed between forward and backward"):
        y.sum().backward()
