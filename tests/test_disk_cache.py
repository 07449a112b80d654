"""Captures that are kept on disk: they serve later processes, and never a model that has changed."""

import errno
import importlib
import os
import sys
import warnings

import pytest
import torch
from networks import Lambda, assert_same_behaviour
from support import ROOT, run_python

from torch_ext import optimize, report, restore
from torch_ext._runtime import disk_cache

SOURCE = """
import dataclasses
import torch

GAIN = 2.0
TABLE = {"shift": 1.0}

@dataclasses.dataclass
class Config:
    slope: float = 0.1

class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, x):
        return x * self.factor

def helper(x, power=2):
    return x.abs() ** power

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.a, self.norm = Config(), torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)
        self.act = torch.nn.Tanh()

    def forward(self, x):
        y = torch.nn.functional.leaky_relu(self.norm(self.a(x)), self.config.slope)
        return Scaler(3).apply(self.act(helper(y) * GAIN + TABLE["shift"]))
"""
EDITS = {
    "forward": ("helper(y) * GAIN", "helper(y) / GAIN"),
    "a function": ("x.abs() ** power", "x.cos() ** power"),
    "a default": ("power=2", "power=3"),
    "a method of an object that forward makes": ("x * self.factor", "x + self.factor"),
    "a global": ("GAIN = 2.0", "GAIN = 0.5"),
    "an item of a global": ('"shift": 1.0', '"shift": -1.0'),
    "a config": ("slope: float = 0.1", "slope: float = 0.9"),
    "a submodule's class": ("nn.Tanh()", "nn.Sigmoid()"),
    "a submodule's setting": ("BatchNorm1d(8)", "BatchNorm1d(8, eps=0.5)"),
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return tmp_path / "cache"


def is_loaded(cache, source=SOURCE, batch=3):
    """Checks a fresh import of the model, with fresh weights."""
    (cache.parent / "cached_model.py").write_text(source)
    importlib.invalidate_caches()
    module = importlib.reload(importlib.import_module("cached_model"))
    model, plain = module.Net().eval(), module.Net().eval()
    model.load_state_dict(plain.state_dict())
    assert_same_behaviour(optimize(model, inplace=True, fallback="error"), plain, torch.randn(batch, 8))
    text = report(model)
    restore(model)
    return "Loaded from the disk cache" in text


def test_an_entry_serves_other_weights_and_sizes(cache):
    assert [is_loaded(cache, batch=batch) for batch in (3, 1, 7)] == [False, True, True]
    assert cache.stat().st_mode & 0o077 == 0


def with_ending(ending, *definitions):
    """SOURCE, with other lines at the end of `forward`."""
    return SOURCE.replace("return Scaler(3)", f"{ending}\n        return Scaler(3)") + "\n".join(definitions)


@pytest.mark.parametrize(
    "source",
    [
        with_ending("y = torch.nn.functional.max_pool1d(y[:, None], 3, 1, 1)[:, 0]"),
        with_ending("y = y + len([*collections.UserDict(a=1).keys()])", "import collections"),
        with_ending("y = y + hasattr(x, 'names') + hasattr(x, 'ndim')"),
    ],
    ids=["a function that is a closure", "a module that renames itself", "a question about an input"],
)
def test_ordinary_python_does_not_keep_a_model_out_of_the_cache(cache, source):
    assert [is_loaded(cache, source, batch) for batch in (3, 5)] == [False, True]


def test_a_constant_result_is_asked_for_again(cache, monkeypatch):
    gain = "@torch.compiler.assume_constant_result\ndef gain(name):\n    return int(os.environ[name])"
    source = with_ending("y = y * gain('GAIN')", "import os", gain)
    for value, expected in [("2", False), ("2", True), ("3", False)]:
        monkeypatch.setenv("GAIN", value)
        assert is_loaded(cache, source) == expected


def test_the_report_says_why_a_model_is_not_stored(cache):
    constant = torch.compiler.assume_constant_result(lambda: 2)
    model = optimize(Lambda(lambda self, x: self.a(x) * constant(), a=torch.nn.Linear(8, 8)).eval(), inplace=True)
    model(torch.randn(3, 8))
    assert "It is not in the disk cache" in report(model)


def test_an_entry_serves_another_process_in_another_folder(cache):
    script = """import cached_model, torch, torch_ext
model, x = cached_model.Net().eval(), torch.randn(5, 8)
with torch.no_grad():
    expected = model(x)
    torch.testing.assert_close(torch_ext.optimize(model, inplace=True)(x), expected)
print(torch_ext.report(model))"""
    for folder, source in (("built", SOURCE), ("moved", f"# One more line.\n{SOURCE}")):
        (place := cache.parent / folder).mkdir()
        (place / "cached_model.py").write_text(source)
        assert ("Loaded from" in run_python(script, cwd=place, PYTHONPATH=str(ROOT)).stdout) == (folder == "moved")


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_model_is_captured_again(cache, edit):
    edited = SOURCE.replace(*EDITS[edit])
    assert edited != SOURCE
    assert [is_loaded(cache, each) for each in (SOURCE, edited, edited, SOURCE)] == [False, False, True, True]


def test_another_release_captures_again(cache, monkeypatch):
    assert not is_loaded(cache)
    assert torch.__version__ in disk_cache.releases()
    monkeypatch.setattr(disk_cache, "releases", lambda: "another")
    assert not is_loaded(cache)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    is_loaded(cache)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_loaded(cache) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_only_loses_the_speed_up(cache, monkeypatch, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    is_loaded(cache)
    for name in ("replace", "utime"):
        monkeypatch.setattr(os, name, refuse)
    edited = SOURCE.replace(*EDITS["forward"])
    assert [is_loaded(cache, each) for each in (SOURCE, edited, edited)] == [True, False, False]
    assert len(list(cache.iterdir())) == 1


def test_a_folder_that_others_can_write_to_is_not_used(cache):
    is_loaded(cache)
    cache.chmod(0o777)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not is_loaded(cache) and not is_loaded(cache)
    assert sum("other users can write" in str(each.message) for each in caught) == 1


def test_the_oldest_entries_make_room(cache, monkeypatch):
    is_loaded(cache)
    monkeypatch.setattr(disk_cache, "LARGEST_SIZE", 1.5 * next(cache.iterdir()).stat().st_size)
    edited = SOURCE.replace(*EDITS["forward"])
    assert [is_loaded(cache, each) for each in (edited, edited, SOURCE)] == [False, True, False]
    assert len(list(cache.iterdir())) == 1
