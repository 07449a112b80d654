"""Whole models on the engine: what is planned, what is kept between calls, and what a profile shows."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from networks import Joined, Lambda, Tiny, assert_same_behaviour, operators_run, ready, stages_run
from support import as_saved, assert_same, needs_torchscript, run_python
from torch import nn

import torch_ext
from torch_ext._library import native

X = torch.randn(1, 3, 40, 40)


@pytest.fixture(scope="module")
def fast():
    torch.manual_seed(0)
    return torch_ext.optimize(ready(Tiny()), (X,))


@pytest.mark.parametrize(
    "convert",
    [
        lambda fast: fast,
        as_saved,
        pytest.param(lambda fast: torch.jit.trace(fast, (X,)), marks=needs_torchscript),
        lambda fast: torch.export.export(fast, (X,)).module(),
        lambda _: torch.compile(ready(Tiny()), backend="torch_ext"),
        lambda _: torch_ext.quantize(ready(Tiny()), [X], progress=False),
    ],
)
def test_a_network_is_one_call_in_every_form(fast, convert):
    runner = convert(fast)
    runner(X)
    assert operators_run(runner, X).count("torch_ext::run_program") == 1


def test_an_eager_call_needs_no_torchscript(monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    model = ready(Tiny())
    assert_same_behaviour(torch_ext.optimize(model, (X,)), model, X)


def test_neighbouring_layers_share_a_stage_and_views_copy_nothing():
    model = ready(Joined())
    fast = torch_ext.optimize(model, (X,))
    assert_same_behaviour(fast, model, torch.randn(3, 3, 19, 26))
    names = [name for name, _ in stages_run(fast, X)]
    assert names[:4] == ["pair.0 + pair.2", "branches.0", "branches.1", "mix"]
    assert [algorithm for _, algorithm in stages_run(fast, X)][4:] == ["interleave", "copy"]  # into the output's layout


def test_an_inverted_residual_block_is_one_stage():
    block = nn.Sequential(nn.Conv2d(16, 64, 1), nn.ReLU6(), nn.Conv2d(64, 64, 3, 1, 1, groups=64), nn.Conv2d(64, 16, 1))
    model, x = Lambda(lambda self, x: self.block(x) + x, block=block), torch.randn(1, 16, 40, 40)
    fast = torch_ext.optimize(model, (x,))
    assert_same_behaviour(fast, model, x)
    assert ("block.0 + block.2 + block.3", "bottleneck") in stages_run(fast, x)


def test_a_gate_joins_the_1x1_layer_after_it():
    def excites(self, x):
        y = self.a(x)
        return self.b(y * self.gate(y.mean((2, 3))).sigmoid().view(x.size(0), -1, 1, 1))

    model = Lambda(excites, a=nn.Conv2d(3, 32, 1), gate=nn.Linear(32, 32), b=nn.Conv2d(32, 32, 1))
    fast = torch_ext.optimize(model, (X,))
    assert_same_behaviour(fast, model, torch.randn(3, 3, 9, 7))
    assert ("b", "staged") in stages_run(fast, X)


def test_a_sum_is_made_inside_the_concatenation_that_holds_one_of_its_terms():
    def splits(self, x):
        left, right = self.a(x).chunk(2, 1)
        return self.c(torch.cat([left, right, right + self.b(right).sigmoid()], 1)).mean((2, 3))

    model = Lambda(splits, a=nn.Conv2d(3, 32, 1), b=nn.Conv2d(16, 16, 3, padding=1), c=nn.Conv2d(48, 32, 1))
    fast = torch_ext.optimize(model, (X,))
    assert_same_behaviour(fast, model, torch.randn(3, 3, 9, 7))
    assert "copy" not in [algorithm for _, algorithm in stages_run(fast, X)]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_layer_that_adds_an_upsampled_map_is_made_inside_its_concatenation(mode):
    def pyramid(self, x):
        fine = self.a(x)
        merged = self.lateral(fine) + F.interpolate(self.coarse(fine), size=fine.shape[2:], mode=mode)
        return self.c(torch.cat([merged, self.b(merged)], 1)).mean((2, 3))

    layers = {"a": (3, 16, 1), "lateral": (16, 32, 1), "coarse": (16, 32, 2, 2), "b": (32, 8, 1), "c": (40, 8, 1)}
    model = Lambda(pyramid, **{name: nn.Conv2d(*sizes) for name, sizes in layers.items()})
    fast = torch_ext.optimize(model, (X,))
    assert_same_behaviour(fast, model, torch.randn(3, 3, 9, 7))
    assert "copy" not in [algorithm for _, algorithm in stages_run(fast, X)]


@pytest.mark.parametrize("returns_all", [False, True])
def test_the_concatenations_of_a_dense_block_share_their_memory(returns_all):
    def forward(self, x):
        parts, joined = [self.stem(x)], []
        for conv in self.convs:
            joined.append(torch.cat(parts, 1))
            parts.append(conv(joined[-1]).relu())
        return (parts[-1], *joined) if returns_all else parts[-1]

    convs = nn.ModuleList(nn.Conv2d(16 * count, 16, 3, padding=1) for count in (1, 2, 3, 4))
    model = Lambda(forward, stem=nn.Conv2d(3, 16, 1), convs=convs)
    fast = torch_ext.optimize(model, (X,))
    assert_same_behaviour(fast, model, torch.randn(2, 3, 9, 13))
    assert returns_all or "copy" not in [algorithm for _, algorithm in stages_run(fast, X)][:5]


def test_callers_share_a_model_while_the_cache_is_cleared(fast):
    inputs = [torch.randn(1, 3, size, size) for size in range(5, 45, 2)]  # more than the plans that are kept
    expected = [fast(x) for x in inputs]

    def call(index):
        if index % 50 == 0:
            torch_ext.clear_cache()
        assert_same(fast(inputs[index % 20]), expected[index % 20])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(600)))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("write", [lambda w: w[0].neg_(), lambda w: w.data.neg_(), lambda w: w.set_(-w)])
def test_a_plan_follows_each_buffer(int8, write):
    model = ready(Tiny(8))
    fast = torch_ext.quantize(model, [X], progress=False) if int8 else torch_ext.optimize(model, (X,))
    for name, buffer in fast.named_buffers():
        fast(X)
        if "qparams" not in name:
            write(buffer)
            assert_same(fast(X), pickle.loads(pickle.dumps(fast))(X))


def test_plans_and_packings_die_with_their_model():
    gc.collect()
    torch_ext.clear_cache()
    fast = torch_ext.optimize(ready(Tiny()), (X,))
    fast(X)
    assert native.packed_bytes() > 0 and native.arena_bytes() > 0
    del fast
    gc.collect()
    torch.ops.torch_ext.packed_conv2d(X, torch.empty(1, 3, 1, 1).fill_(1))  # a miss sweeps what capture left
    assert native.packed_bytes() < 1000
    torch_ext.clear_cache()
    assert native.arena_bytes() == 0


def test_the_arena_is_reused_along_a_chain_of_layers():
    model = nn.Sequential(*(nn.Conv2d(16, 16, 1) for _ in range(20))).eval()
    x = torch.randn(1, 16, 64, 64)
    fast = torch_ext.optimize(model, (x,))
    torch_ext.clear_cache()
    fast(x)
    assert 2 * x.nbytes <= native.arena_bytes() < 3 * x.nbytes


def test_an_arena_that_cannot_be_had_raises_and_the_next_call_works():
    run_python("""
import resource, pytest, torch, torch_ext
model = torch.nn.Sequential(torch.nn.Conv2d(1, 64, 1), torch.nn.AdaptiveAvgPool2d(1)).eval()
x = torch.ones(1, 1, 8, 8)
fast = torch_ext.optimize(model, (x,))
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30), resource.RLIM_INFINITY))
with pytest.raises(torch.OutOfMemoryError, match="run_program: not enough memory"):
    fast(x[:, :, :1, :1].expand(1, 1, 9000, 9000))
torch.testing.assert_close(fast(x), model(x))
""")


def test_stored_forms_of_a_later_release_are_refused_by_name(fast):
    state = fast.state_dict()
    state._metadata[""]["version"] = 4
    with pytest.raises(RuntimeError, match="state_dict has format version 4"):
        fast.load_state_dict(state)
    rebuild, (graph, *others), _ = fast.__reduce__()
    with pytest.raises(RuntimeError, match="pickle has format version 4"):
        rebuild(graph.replace('"version": 3', '"version": 4'), *others)


def test_profile_names_the_users_layers_and_what_pytorch_runs(capsys):
    model = Lambda(lambda self, x: self.net(x).cumprod(1), net=Tiny())
    fast = torch_ext.optimize(model, (X,))
    rows = torch_ext.profile(fast, (X,))
    stem = rows[0]
    assert (stem.name, stem.shape, stem.runs_on) == ("net.stem.0", "1x3x40x40 -> 1x16x20x20", "torch_ext")
    assert stem.algorithm in native.algorithms() and stem.seconds > 0 and stem.share_of_limit > 0
    assert [row.name for row in rows if row.runs_on == "PyTorch"] == ["1 x aten::cumprod"]
    assert "net.head" in capsys.readouterr().out
    assert "torch_ext::conv net.stem.0" in operators_run(fast, X)
