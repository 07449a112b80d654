"""A key-value cache is updated in place, and nobody can tell."""

import copy
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from networks import operators_run
from support import assert_near
from torch import nn

from torch_ext import optimize, report
from torch_ext._library import native

pytestmark = pytest.mark.usefixtures("no_grad")


class Cache:
    def __init__(self, keys):
        self.keys = keys


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(8, 128)

    def forward(self, x, cache):
        new = self.projection(x).unflatten(-1, (2, 64)).transpose(1, 2)
        cache.keys = torch.cat([cache.keys, new], -2)
        return F.scaled_dot_product_attention(new, cache.keys, cache.keys)


@pytest.fixture(scope="module")
def models():
    plain = Step().eval()
    return optimize(copy.deepcopy(plain), inplace=True, fallback="error"), plain


def step(model, cache, seed=0, tokens=1):
    return model(torch.randn(2, tokens, 8, generator=torch.Generator().manual_seed(seed)), cache)


def warm_cache(model):
    cache = Cache(torch.randn(2, 2, 70, 64, generator=torch.Generator().manual_seed(9)))
    step(model, cache)
    step(model, cache)
    return cache


def test_a_step_copies_no_cache_and_needs_no_new_capture(models):
    ours, theirs = map(warm_cache, models)
    addresses = []
    for seed in range(80):
        assert_near(step(models[0], ours, seed, 1 + seed % 2), step(models[1], theirs, seed, 1 + seed % 2))
        addresses.append(ours.keys.data_ptr())
    assert_near(ours.keys, theirs.keys)
    assert sum(old != new for old, new in itertools.pairwise(addresses)) <= 4
    assert report(models[0]).count("runs as one graph") == 1


def two_continuations(model, cache):
    other = copy.copy(cache)
    return step(model, cache, 1), step(model, other, 2), step(model, cache, 3), cache.keys, other.keys


def a_cropped_cache(model, cache):
    whole, cache.keys = cache.keys, cache.keys[:, :, :-3]
    return step(model, cache, 1), cache.keys, whole


def writes(model, cache, hold=lambda keys: keys):
    old = hold(cache.keys)
    step(model, cache, 1)
    old[:, :, 0] = 5
    cache.keys[:, :, 1] = 7
    return torch.as_tensor(old), step(model, cache, 2), cache.keys


def continuations_in_threads(model, cache):
    caches = [copy.copy(cache) for _ in range(6)]
    del cache.keys
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(torch.no_grad()(lambda seed: step(model, caches[seed], seed)), range(6)))
    return [each.keys for each in caches]


SCENARIOS = {
    "two continuations": two_continuations,
    "a cropped cache": a_cropped_cache,
    "writes to either tensor": writes,
    "writes through a view": lambda *args: writes(*args, lambda keys: keys.detach()[:1]),
    "writes through NumPy": lambda *args: writes(*args, torch.Tensor.numpy),
    "threads": continuations_in_threads,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", SCENARIOS)
def test_it_behaves_as_in_pytorch(models, name, mode):
    with mode():
        torch.testing.assert_close(*(SCENARIOS[name](model, warm_cache(model)) for model in models))


def test_a_saved_cache_holds_nothing_else(models):
    torch.save(warm_cache(models[0]).keys, file := io.BytesIO())
    keys = torch.load(io.BytesIO(file.getvalue()))
    whole = torch.empty(0).set_(keys.untyped_storage())
    assert whole.numel() > keys.numel() and whole.count_nonzero() == keys.count_nonzero()


class WindowStep(Step):
    def forward(self, x, cache):
        result = super().forward(x, cache)
        cache.keys = cache.keys[:, :, -70:]
        return result


class StaticStep(Step):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x, cache):
        new = self.projection(x).unflatten(-1, (2, 64)).transpose(1, 2)
        places = torch.arange(x.size(1)) + cache.length
        cache.length.add_(x.size(1))
        self.write(cache.keys, places, new)
        return F.scaled_dot_product_attention(new, cache.keys, cache.values), cache.keys


def put(keys, places, new):
    keys[:, :, places] = new


WRITES = {"index_copy_": lambda keys, places, new: keys.index_copy_(2, places, new), "index_put_": put}


class Snapshots(StaticStep):
    def forward(self, x, cache):
        before = cache.keys.clone()
        return *super().forward(x, cache), cache.keys.clone(), before if x.size(1) == 2 else None


def twins_of(plain):
    return optimize(copy.deepcopy(plain.eval()), inplace=True, fallback="error"), plain


def static_cache(length=0):
    cache = Cache(torch.randn(2, 2, 70, 64, generator=torch.Generator().manual_seed(9)))
    cache.values, cache.length = cache.keys + 1, torch.tensor(length)
    return cache


def test_a_longer_cache_needs_a_plan_only_when_it_outgrows_its_room(models):
    cache, before = warm_cache(models[0]), native.plans_made()
    for _ in range(25):
        step(models[0], cache)
    assert native.plans_made() == before


def test_a_sliding_window_moves_along_its_memory():
    models = twins_of(WindowStep())
    ours, theirs = map(warm_cache, models)
    storages = []
    for seed in range(80):
        assert_near(step(models[0], ours, seed, 1 + seed % 2), step(models[1], theirs, seed, 1 + seed % 2))
        storages.append(ours.keys.data_ptr() - 4 * ours.keys.storage_offset())
    assert sum(old != new for old, new in itertools.pairwise(storages)) <= 4
    for scenario in SCENARIOS.values():
        torch.testing.assert_close(*(scenario(model, warm_cache(model)) for model in models))


@pytest.mark.parametrize("name", WRITES)
def test_a_static_cache_is_written_where_it_lies_in_one_engine_call(name):
    models, (ours, theirs) = twins_of(StaticStep(WRITES[name])), (static_cache(), static_cache())
    for seed in range(4):
        version, (actual, keys) = ours.keys._version, step(models[0], ours, seed, 1 + seed % 2)
        assert_near(actual, step(models[1], theirs, seed, 1 + seed % 2)[0])
        assert keys is ours.keys and keys._version > version
    torch.testing.assert_close(vars(ours), vars(theirs))
    native.start_timing()
    assert operators_run(lambda: step(models[0], ours)).count("torch_ext::run_program") == 1
    assert [stage.algorithm for stage in native.stop_timing() if stage.kind == "index_copy"] == ["scatter"]
    with pytest.raises(IndexError):
        step(models[0], static_cache(70))


@pytest.mark.parametrize("name", WRITES)
def test_a_static_cache_may_have_any_strides_or_share_its_memory(name):
    def with_shared_values(cache):
        cache.values = torch.from_numpy(cache.keys.numpy())

    def with_other_strides(cache):
        cache.keys = cache.keys.transpose(1, 2).contiguous().transpose(1, 2)

    def from_the_end(cache):
        cache.length -= 3 if name == "index_put_" else 0

    models = twins_of(StaticStep(WRITES[name]))
    for change in (from_the_end, with_shared_values, with_other_strides, from_the_end):
        change(ours := static_cache())
        change(theirs := static_cache())
        torch.testing.assert_close(step(models[0], ours, 1, 2), step(models[1], theirs, 1, 2))
        torch.testing.assert_close(vars(ours), vars(theirs))


@pytest.mark.parametrize("tokens", [1, 2], ids=["after", "before and after"])
def test_a_copy_of_a_static_cache_keeps_its_values(tokens):
    def results(model, cache):
        return [step(model, cache, seed, tokens) for seed in range(3)]

    torch.testing.assert_close(*(results(model, static_cache()) for model in twins_of(Snapshots(put))))
