"""A key-value cache grows in place, and nobody can tell."""

import copy
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import assert_near
from torch import nn

from torch_ext import optimize, report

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
