"""What earlier releases stored still loads. Never regenerate tests/saved: its files stand for what users hold."""

import re
from pathlib import Path

import pytest
import torch
from networks import Tiny, ready
from saved_models import MODELS, Packed, Queries, Structured, Token
from support import HAS_TORCHSCRIPT, assert_near, scripted, traced
from torch.utils._pytree import tree_leaves

import torch_ext

SAVED = Path(__file__).with_name("saved")
LOADERS = {
    "pickle.pt": lambda path: torch.load(path, weights_only=False),
    "pt2": lambda path: torch.export.load(path).module(),
} | (dict.fromkeys(["torchscript.pt", "traced.pt", "frozen.pt"], torch.jit.load) if HAS_TORCHSCRIPT else {})


def stored(suffix):
    return sorted(path.name.removesuffix(f".{suffix}") for path in SAVED.glob(f"*.{suffix}"))


@torch.no_grad()
def assert_gives_its_sample(model, name):
    x, expected = torch.load(SAVED / f"{name}.sample.pt")
    actual = model(x[0], mask=x[1]) if name.startswith("structured") else model(x)
    for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        # Float work between int8 layers differs between CPUs in its last bits, which can move a byte by one step.
        assert_near(*pair, 2e-2 if re.search("int8|rotated|bfloat16", name) else 2e-3 if ".int16" in name else 1e-5)


@pytest.mark.parametrize(("name", "suffix"), [(name, suffix) for suffix in LOADERS for name in stored(suffix)])
def test_a_saved_model_gives_its_outputs(name, suffix):
    assert_gives_its_sample(LOADERS[suffix](SAVED / f"{name}.{suffix}"), name)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [(name, suffix) for suffix in ("state_dict.pt", "bare_state_dict.pt") for name in stored(suffix)],
)
def test_a_state_dict_fits_what_the_same_call_returns_now(name, suffix):
    torch.manual_seed(1)
    x, architecture = torch.randn(2, 3, 16, 16), name.split(".")[0]
    if architecture == "packed":
        fresh = Packed()
    elif architecture == "structured":
        model, call = Structured().eval(), {"ids": torch.randint(20, (2, 6)), "mask": torch.ones(2, 6).bool()}
        fresh = torch_ext.quantize(model, [call]) if "int8" in name else torch_ext.optimize(model, (), call)
    else:
        model = ready(MODELS[architecture]() if architecture in MODELS else Tiny(8))
        model = model.double() if "double" in name else model
        model, precision = model.bfloat16() if "bfloat16" in name else model, "int8" if "rotated" in name else "float32"
        x = x.to(torch.load(SAVED / f"{name}.sample.pt")[0].dtype)
        fresh = (
            torch_ext.quantize(model, [x]) if "int8" in name else torch_ext.optimize(model, (x,), precision=precision)
        )
    fresh.load_state_dict(torch.load(SAVED / f"{name}.{suffix}"))
    assert_gives_its_sample(fresh, name)


@pytest.mark.parametrize("name", ["detector.float", "excited.int8", "parts.float"])
def test_an_old_pickle_can_be_saved_again(name, tmp_path):
    model = LOADERS["pickle.pt"](SAVED / f"{name}.pickle.pt")
    torch.save(model, tmp_path / "again")
    assert_gives_its_sample(LOADERS["pickle.pt"](tmp_path / "again"), name)
    traces = [] if name == "parts.float" else traced(model, torch.randn(1, 3, 8, 8))
    for form in (*traces, *scripted(model)):
        assert_gives_its_sample(form, name)


@pytest.mark.parametrize("kind", ["float", "int8"])
@pytest.mark.parametrize("architecture", [Queries, Token])
def test_a_state_dict_fits_a_model_whose_batch_was_once_fixed(architecture, kind):
    state, x, expected = torch.load(SAVED / f"{architecture.__name__.lower()}.{kind}.batch_of_one.pt")
    model = ready(architecture())
    for _ in range(2):  # and what it then saves
        fresh = torch_ext.quantize(model, [x]) if kind == "int8" else torch_ext.optimize(model, (x,))
        fresh.load_state_dict(state)
        assert_near(fresh(x), expected, 2e-2 if kind == "int8" else 1e-4)
        state = fresh.state_dict()


@pytest.mark.parametrize("name", [name for name in stored("pickle.pt") if "in_place" in name])
def test_a_model_that_was_pickled_in_place_is_still_fast(name):
    model = LOADERS["pickle.pt"](SAVED / f"{name}.pickle.pt")
    assert_gives_its_sample(model, name)
    assert torch_ext.report(model).startswith("100%") and ("quantized_" in torch_ext.report(model)) == ("int8" in name)


@pytest.mark.parametrize("name", [name for name in stored("state_dict.pt") if name.endswith(".int8")])
def test_an_old_int8_state_dict_gives_what_the_old_pickle_does(name):
    x, architecture = torch.randn(2, 3, 16, 16), name.split(".")[0]
    state, old = torch.load(SAVED / f"{name}.state_dict.pt"), LOADERS["pickle.pt"](SAVED / f"{name}.pickle.pt")
    fresh = torch_ext.quantize(ready(MODELS[architecture]()), [x])
    fresh.load_state_dict(state)
    assert_near(fresh(x), old(x), 2e-2 if architecture == "transformer" else 1e-5)
