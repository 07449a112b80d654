"""A state_dict holds the model's graph with its weights."""

import io
import json

import pytest
import torch
from networks import Lambda, Tiny, ready
from safetensors.torch import load, save
from saved_models import MODELS
from support import assert_same
from torch import nn

from torch_ext import optimize, quantize, report

pytestmark = pytest.mark.usefixtures("no_grad")
X = torch.randn(2, 3, 16, 16)
FORMS = {"float": lambda model: optimize(model, (X,)), "int8": lambda model: quantize(model, [X], progress=False)}


def with_graph(state, change):
    graph = json.loads(bytes(state["_extra_state"].tolist()))
    change(graph)
    return {**state, "_extra_state": torch.tensor(list(json.dumps(graph).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["transformer", "detector", "windows"])
def test_it_survives_safetensors_and_weights_only(name, form):
    source, fresh = (FORMS[form](ready(MODELS[name]())) for _ in range(2))
    torch.save(load(save(source.state_dict())), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(fresh(X), source(X))


def test_the_graph_goes_with_the_weights():
    def model(function):
        return optimize(Lambda(lambda self, x: function(self.a(x)), a=nn.Conv2d(3, 4, 1)), (X,))

    source, fresh = model(lambda y: (y * 3).tanh().cumprod(1)), model(torch.relu)
    fresh.load_state_dict(source.state_dict())
    assert_same(fresh(X), source(X))
    assert "another graph" in report(fresh)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {name: x.half() for name, x in state.items()}, "must stay a uint8 tensor"),
        (lambda state: state | {"_extra_state": state["_extra_state"][:-9]}, "damaged"),
        (lambda _: optimize(ready(Tiny(16)), (X,)).state_dict(), "another model's"),
        (lambda _: FORMS["int8"](ready(Tiny(8))).state_dict(), "another model's"),
        (lambda state: with_graph(state, lambda graph: graph.update(version=4)), "format version 4"),
        (
            lambda state: with_graph(state, lambda graph: graph["nodes"][1].update(target="aten.save.default")),
            "calls aten.save",
        ),
        (lambda state: with_graph(state, lambda graph: graph["checks"].update(margins=["print(1)"])), "no arithmetic"),
        (
            lambda state: with_graph(state, lambda graph: graph["buffers"].update(more=["float32", [1], True])),
            "must be whole",
        ),
    ],
)
def test_one_that_does_not_fit_is_refused_and_changes_nothing(spoil, message):
    fast = optimize(ready(Tiny(8)), (X,))
    expected, state = fast(X), optimize(ready(Tiny(8)), (X,)).state_dict()
    with pytest.raises(RuntimeError, match=message):
        fast.load_state_dict(spoil(state))
    assert_same(fast(X), expected)
