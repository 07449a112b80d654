"""`optimize` leaves the process as it found it."""

import copy
import logging
import math
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from networks import Lambda, Tiny, assert_same_behaviour, on_our_kernels, ready
from support import needs_torchscript, run_python
from torch import nn

from torch_ext import clear_cache, optimize, report, restore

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


def test_a_failed_export_leaves_no_hook_on_other_modules():
    optimize(Lambda(lambda self, x: self.a(x) if x.sum() > 0 else x, a=nn.Conv2d(3, 4, 1)), (X.abs(),))
    assert not nn.modules.module._global_buffer_registration_hooks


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


def during_a_capture(inplace, poll):
    """What `poll` returns in another thread, while this one captures an unrelated model."""
    model, stop, seen = Lambda(lambda self, x: self.net(x) + torch.rand(5), net=Tiny()), threading.Event(), []

    def loop():
        while not stop.wait(0.001):
            seen.append(poll())

    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(loop)
        try:
            optimize(model, (X,), inplace=inplace)
            time.sleep(0.05)
        finally:
            stop.set()
        polling.result()
    assert len(seen) > 10
    return seen


@pytest.mark.parametrize("inplace", [False, True])
def test_a_capture_changes_nothing_for_another_thread(inplace, capsys):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1).eval()
    conv, tokens, padding = nn.Conv2d(3, 16, 3), torch.randn(2, 4, 16), torch.arange(4) >= torch.tensor([[4], [2]])
    fast, logger = optimize(ready(Tiny()), (X,), inplace=True), logging.Logger("server")

    @torch.no_grad()
    def results():
        with on_our_kernels():
            outputs = [fast(X), conv(X), encoder(tokens, src_key_padding_mask=padding)]
        flags = [repr(torch.compiler.is_compiling()), torch.backends.mkldnn.enabled, repr(math.pow(2, 3))]
        return [each.sum().item() for each in outputs] + flags

    def poll():
        logger.error("a line")
        warnings.warn("a warning", stacklevel=1)
        return int(torch.randint(2**62, ())), random.random(), results()

    expected = results()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        integers, floats, seen = zip(*during_a_capture(inplace, poll), strict=True)
    assert all(each == expected for each in seen)
    assert len(set(integers)) == len(set(floats)) == len(seen)
    assert capsys.readouterr().err.count("a line") == len(seen)
    assert sum(str(each.message) == "a warning" for each in caught) == len(seen)


def test_a_failed_export_prints_nothing(capfd):
    optimize(Lambda(lambda self, x: self.a(x) if x.sum() > 0 else -self.a(x), a=nn.Conv2d(3, 4, 1)), (X,))
    assert capfd.readouterr().err == ""


def test_first_calls_from_many_threads_cause_one_capture():
    model, barrier = ready(Tiny()), threading.Barrier(16)
    fast = optimize(copy.deepcopy(model), inplace=True)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: (barrier.wait(), assert_same_behaviour(fast, model, X)), range(16)))
    assert report(fast).count("runs as one graph") == 1


@pytest.mark.parametrize("inplace", [False, True])
def test_clearing_the_cache_and_optimizer_steps_are_safe_while_others_serve(inplace):
    model = Lambda(lambda m, x: m.a(x) + torch.arange(x.size(0))[:, None].sin() * m.a.bias, a=nn.Linear(32, 32))
    fast = optimize(model if inplace else copy.deepcopy(model), (torch.ones(4, 32),), inplace=inplace)
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(torch.no_grad()(fast), torch.ones(2 + index % 2, 32)) for index in range(300)]
        while not calls[-1].done():
            optimizer.step()
            clear_cache()
        assert all(each.result().isfinite().all() for each in calls)
    if inplace:
        assert_same_behaviour(fast, restore(copy.deepcopy(model)), torch.ones(2, 32))


def test_a_child_forked_during_a_capture_is_not_left_compiling():
    run_python("""
import os, signal, sys, threading, time, torch, torch_ext
from torch_ext._frontend.process import compile_lock
from networks import assert_same_behaviour
def deep():
    return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(40))).eval()
x, call = torch.ones(2, 8), torch.nn.Module.__call__
for inplace in (True, False):
    thread = threading.Thread(target=torch_ext.optimize, args=(deep(), (x,)), kwargs={"inplace": inplace})
    thread.start()
    while thread.is_alive() and "unlocked" in repr(compile_lock):
        time.sleep(0.01)
    time.sleep(0.2)
    if (child := os.fork()) == 0:
        signal.alarm(100)
        assert not torch.compiler.is_compiling() and torch.nn.Module.__call__ is call
        assert_same_behaviour(torch_ext.optimize(model := deep()[:2].eval(), (x,)), model, x)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    thread.join()
""")


def test_a_model_that_asks_whether_it_is_compiled_gets_a_bool():
    def forward(m, x):
        flags = torch.compiler.is_compiling(), torch.compiler.is_exporting()
        return m.a(x) * (type(flags[0] | flags[1]) is bool)

    model = Lambda(forward, a=nn.Conv2d(3, 4, 1))
    fast = optimize(model, (X,))
    assert fast.report.startswith("The model runs as one graph")
    assert_same_behaviour(fast, model, X)
