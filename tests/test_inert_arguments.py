"""An argument that changes no operator costs no capture, and one that does is never taken for such."""

import copy
from collections import UserDict

import pytest
import torch
from networks import on_our_kernels
from torch import nn

from torch_ext import optimize, report

pytestmark = pytest.mark.usefixtures("no_grad")
KNOWN = ("x", "gain")
SIZES = [(1, 1), (2, 5), (3, 40)]


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(8, 8), 0

    def forward(self, x, gain=1):
        return {"tokens": self.layer(x) * gain + self.shift, "length": x.shape[1]}


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.trunk, self.head = function, Trunk(), nn.Linear(8, 3)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def encode(self, features, **options):
    """As sentence-transformers does."""
    given = {key: value for key, value in {**features, **options}.items() if key in KNOWN}
    features["embedding"] = self.trunk(**given)["tokens"].mean(1)
    return features


def plain_values(value):
    if isinstance(value, dict | UserDict):
        return [(key, plain_values(item)) for key, item in value.items()]
    return value


def captures_after(forward, *calls):
    """Each call is tried at several sizes, since a wrong reuse may show only at another size."""
    plain = Model(forward).eval()
    fast = optimize(copy.deepcopy(plain), inplace=True, fallback="error")
    for sizes in SIZES:
        for call in calls:
            x = torch.randn(*sizes, 8)
            with on_our_kernels():
                actual = call(fast, x)
            assert_alike(plain_values(actual), plain_values(call(plain, x)))
    return report(fast).count("  Captured")


def assert_alike(actual, expected):
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected)
    else:
        assert actual == expected


def bare(model, x):
    return model(UserDict(x=x))


def prompted(model, x):
    return model(UserDict(x=x, prompt_length=3))


@pytest.mark.parametrize(
    "calls",
    [
        (bare, prompted),
        (prompted, bare),
        (bare, lambda model, x: model(UserDict(labels=x + 1, x=x))),
        (bare, lambda model, x: model(UserDict(x=x), task="query"), prompted),
        (
            lambda model, x: model({"x": x, "gain": 2, "note": 1}),
            lambda model, x: model({"x": x, "note": 1, "gain": 2}),
        ),
    ],
    ids=["a new key", "a missing key", "a tensor", "a keyword", "another order"],
)
def test_keys_that_reach_no_operator_need_no_capture(calls):
    assert captures_after(encode, *calls) == 1


@pytest.mark.parametrize("by_name", [False, True])
def test_a_constant_that_is_only_checked_needs_no_capture(by_name):
    def forward(self, x, task):
        if task not in ("query", "document", None):
            raise ValueError(task)
        return self.head(self.trunk(x)["tokens"]), task

    def call_with(task):
        return lambda model, x: model(x, task=task) if by_name else model(x, task)

    assert captures_after(forward, *map(call_with, ("query", "document", None))) == 1


def changes_the_pooling(self, features):
    tokens = self.trunk(features["x"])["tokens"]
    return tokens.amax(1) if "prompt_length" in features else tokens.mean(1)


def changes_an_argument(self, features):
    return self.trunk(features["x"], len(features))["tokens"]


def picks_a_submodule(self, features):
    return (self.head if "prompt_length" in features else self.trunk.layer)(features["x"])


def changes_the_result(self, features):
    return self.trunk(features["x"])["tokens"], len(features)


def changes_an_effect(self, features):
    features["count"] = len(features)
    return encode(self, features)


def changes_a_setting_for_a_while(self, features):
    self.trunk.shift = len(features)
    tokens = self.trunk(features["x"])["tokens"]
    self.trunk.shift = 0
    return tokens


def matters_for_long_inputs(self, features):
    tokens = self.trunk(features["x"])["tokens"]
    return tokens * 2 if "prompt_length" in features and features["x"].shape[1] > 9 else tokens + 1


def matters_for_long_results(self, features):
    tokens = self.trunk(features["x"])["tokens"]
    return tokens * 2 if "prompt_length" in features and tokens.shape[1] > 9 else tokens + 1


def matters_for_a_returned_number(self, features):
    result = self.trunk(features["x"])
    is_long = result["length"] + 1 > 0 and "prompt_length" in features and result["length"] > 9
    return result["tokens"] * 2 if is_long else result["tokens"] + 1


@pytest.mark.parametrize(
    "forward",
    [
        *(changes_the_pooling, changes_an_argument, picks_a_submodule, changes_the_result, changes_an_effect),
        *(changes_a_setting_for_a_while, matters_for_long_inputs, matters_for_long_results),
        matters_for_a_returned_number,
    ],
)
def test_a_key_that_matters_is_captured(forward):
    assert captures_after(forward, bare, prompted) > 1


def test_a_number_that_reaches_an_operator_is_captured():
    calls = [lambda model, x, gain=gain: model({"x": x}, gain=gain) for gain in (2, 3, 2.0, 4)]
    assert captures_after(encode, *calls) > 1


def test_a_number_that_the_graph_takes_as_an_input_cannot_go_missing():
    def forward(self, features):
        return self.trunk(features["x"])["tokens"] + features.get("shift", 0)

    calls = [lambda model, x, shift=shift: model({"x": x, "shift": shift}) for shift in (2, 3)]
    assert captures_after(forward, *calls, lambda model, x: model({"x": x})) == 3


def test_a_number_that_keeps_changing_does_not_use_up_the_captures():
    def forward(self, x, step):
        if step < 0:
            raise ValueError(step)
        return self.trunk(x)["tokens"]

    assert captures_after(forward, *(lambda model, x, step=step: model(x, step) for step in range(2, 20))) == 2


def test_a_reused_capture_notices_a_changed_setting():
    def with_shift(model, x):
        model.trunk.shift = 1.5
        result = prompted(model, x)
        model.trunk.shift = 0
        return result

    assert captures_after(encode, bare, prompted, with_shift) == 2


def test_a_later_process_loads_what_was_reused(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CACHE_DIR", str(tmp_path))
    assert [captures_after(encode, bare, prompted), captures_after(encode, prompted)] == [1, 0]
