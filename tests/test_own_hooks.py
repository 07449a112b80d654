"""Hooks that a model uses within its own call are traced with it. Any others keep firing."""

from contextvars import ContextVar
from unittest import mock

import pytest
import torch
from networks import Lambda, assert_same_behaviour
from support import as_saved, assert_same
from torch import nn

from torch_ext import optimize, quantize
from torch_ext._runtime import copying_form

pytestmark = pytest.mark.usefixtures("no_grad")
X = torch.randn(2, 3, 8, 8)
FEATURES = ContextVar("features", default=None)
SEEN = []


def collect(module, args, result):
    if (features := FEATURES.get()) is not None:
        features.append(result)


def collect_and_record(module, args, result):
    collect(module, args, result)
    SEEN.append(result.shape)


def collect_and_print(module, args, result):
    collect(module, args, result)
    print("fired")


class Pyramid(nn.Module):
    def __init__(self, hook=collect):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, padding=1)])
        self.hook = hook
        self.eval()

    def forward(self, x):
        if not getattr(self, "installed", False):
            for layer in self.layers:
                layer.register_forward_hook(self.hook)
            self.installed = True
        token = FEATURES.set(features := [])
        for layer in self.layers:
            x = layer(x).relu()
        FEATURES.reset(token)
        return torch.cat(features, 1)


def is_one_graph(fast):
    return fast.report.startswith("The model runs as one graph")


@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_that_collects_its_features_is_one_graph(has_run):
    model = Pyramid()
    if has_run:
        model(X)
    fast = optimize(model, (X,))
    assert is_one_graph(fast) and hasattr(model, "installed") == has_run
    assert_same_behaviour(as_saved(fast), model, torch.randn(1, 3, 5, 9))


@pytest.mark.filterwarnings("ignore:torch_ext")
@pytest.mark.parametrize("hook", [collect_and_record, collect_and_print])
def test_a_hook_that_does_more_fires_in_each_call(hook, capsys):
    model = Pyramid(hook)
    expected, fast = model(X), optimize(model, (X,))
    SEEN.clear(), capsys.readouterr()
    torch.testing.assert_close(fast(X), expected)
    assert len(SEEN) + capsys.readouterr().out.count("fired") == 2


@pytest.mark.filterwarnings("ignore:torch_ext")
def test_a_hook_that_reports_to_the_caller_keeps_doing_so():
    (model := Pyramid())(X)
    token = FEATURES.set(features := [])
    fast = optimize(nn.Sequential(*model.layers).eval(), (X,))
    features.clear()
    fast(X)
    FEATURES.reset(token)
    assert len(features) == 2


@pytest.mark.parametrize("form", [lambda m: optimize(m, (X,)), lambda m: quantize(m, [X], progress=False)])
def test_a_state_dict_from_when_such_a_model_was_split_loads(form):
    def model():
        return Lambda(lambda m, x: m.head(m.pyramid(x)), pyramid=Pyramid(), head=nn.Conv2d(8, 4, 1))

    with mock.patch.object(copying_form, "with_its_own_hooks", return_value=None):
        old = form(model())
    fresh = form(model())
    assert is_one_graph(fresh) and not is_one_graph(old)
    fresh.load_state_dict(old.state_dict())
    assert_same(fresh(X), old(X))


def test_a_hook_inside_an_optimized_submodule_fires_until_it_is_removed():
    model = Lambda(lambda m, x: m.block(x if x.sum() > 0 else -x), block=nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()))
    fast = optimize(model, (X,))
    handles = [each.block[0].register_forward_hook(lambda _, args, y: y * 2) for each in (fast, model)]
    assert_same_behaviour(fast, model, X, ours=False)
    for handle in handles:
        handle.remove()
    assert_same_behaviour(fast, model, X)
