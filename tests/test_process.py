"""`optimize` leaves the process as it found it."""

import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from networks import Lambda, Tiny, assert_same_behaviour, ready
from support import needs_torchscript, run_python
from torch import nn

from torch_ext import optimize

X = torch.randn(2, 3, 12, 12)


def settings():
    return [
        *(torch.compiler.is_compiling(), torch.backends.mkldnn.enabled, torch.get_rng_state().tolist()),
        *(sys.stderr, list(warnings.filters), logging.getLogger("torch").level, torch.nn.Module.__call__),
    ]


def test_threads_optimize_at_once():
    models = [ready(Tiny(4)) for _ in range(4)]
    optimize(models[0], (X,))  # imports may add filters
    before = settings()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda model: optimize(model, (X,)), models))
    assert settings() == before
    for fast, model in zip(results, models, strict=True):
        assert fast.report.startswith("The model runs as one graph")
        assert_same_behaviour(fast, model, X)


def locked(self, x):
    with self.locks["main"]:
        return self.a(x)


@pytest.mark.parametrize("lock", [threading.Lock, threading.RLock, threading.Condition])
def test_a_model_may_hold_a_lock(lock):
    model = Lambda(locked, a=nn.Conv2d(3, 4, 1))
    model.locks = {"main": lock()}
    fast = optimize(model, (X,))
    assert fast.report.startswith("The model runs as one graph")
    assert_same_behaviour(fast, model, X)


@needs_torchscript
def test_a_failed_script_leaves_the_result_usable():
    model = Lambda(lambda self, x: self.a(x) * self.a.out_channels if x.sum() > 0 else x, a=nn.Conv2d(3, 4, 1))
    fast = optimize(model, (X.abs(),))
    with pytest.raises(RuntimeError):
        torch.jit.script(fast)
    assert_same_behaviour(fast, model, X.abs())


def test_a_child_forked_after_optimize_works():
    run_python("""
import os, signal, torch, torch_ext
torch.set_num_threads(2)
model, x = torch.nn.Conv2d(16, 16, 3).eval(), torch.ones(1, 16, 40, 40)
fast = torch_ext.optimize(model, (x,))
if (child := os.fork()) == 0:
    signal.alarm(60)
    torch.testing.assert_close(fast(x), model(x))
    torch_ext.optimize(model, (x,))
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
""")
