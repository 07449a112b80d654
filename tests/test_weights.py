"""Each call computes with the weights as they are now, and what was made of them goes when they do."""

import copy
import gc
import os
import time
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from in_place_fuzz import Streaming
from networks import Lambda, assert_same_behaviour, ready
from support import IS_OLD_TORCH, assert_near, run_python, scripted
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrize, prune

import torch_ext
from torch_ext._frontend.overhead import without_collections
from torch_ext._library import native
from torch_ext._runtime import compiled, weights

X = torch.randn(2, 16, 7, 7)
SETTLED = 0.3  # seconds after a write, when its barrier may be armed again
pytestmark = [pytest.mark.filterwarnings("error:torch_ext"), pytest.mark.usefixtures("fresh_dynamo", "no_grad")]


@pytest.fixture
def builds(monkeypatch):
    made, build = [], compiled.CompiledGraph.build
    monkeypatch.setattr(compiled.CompiledGraph, "build", lambda *arguments: made.append(None) or build(*arguments))
    return made


def network(conv=nn.Conv2d):
    """The first layer's weight is folded, and the last one's is packed as it is."""
    return ready(nn.Sequential(conv(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), conv(32, 24, 3)))


def reference(model):
    plain = network()
    for index in (0, 3):
        plain[index].weight.copy_(model[index].weight)
        plain[index].bias.copy_(model[index].bias)
    plain[1].load_state_dict(model[1].state_dict())
    return plain


FORMS = {
    "in place": lambda: (model := network(), torch_ext.optimize(model, inplace=True)),
    "backend": lambda: (model := network(), torch.compile(model, backend="torch_ext")),
    "modules": lambda: (model := network(torch_ext.nn.Conv2d), model),
}


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def through_a_vector(layer):
    vector = nn.utils.parameters_to_vector(layer.parameters())
    vector[700] = 3
    nn.utils.vector_to_parameters(vector, layer.parameters())


def with_a_fused_optimizer(layer):
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.weight.grad[5, 3, 1, 1] = 1
    torch.optim.Adam([layer.weight], 1.0, fused=True).step()


def as_a_plain_tensor(layer):
    weight = layer.weight * 2
    del layer.weight
    layer.weight = weight


WRITES = {
    "data": lambda layer: layer.weight.data[5].zero_(),
    "a clamp": lambda layer: layer.weight.data.clamp_(max=layer.weight.max() * 0.9),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.flip(1)),
    "NumPy": lambda layer: layer.weight.detach().numpy()[5].fill(1),
    "DLPack": lambda layer: torch.from_dlpack(layer.weight.detach())[5].fill_(1),
    "the storage": lambda layer: layer.weight.untyped_storage()[4000:4400].fill_(0),
    "swap_tensors": lambda layer: torch.utils.swap_tensors(layer.weight, nn.Parameter(layer.weight.flip(1))),
    "vector_to_parameters": through_a_vector,
    "a fused optimizer": with_a_fused_optimizer,
    "a parametrization": lambda layer: parametrize.register_parametrization(layer, "weight", Halved().eval()),
    "a plain tensor": as_a_plain_tensor,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_followed(form, write):
    if IS_OLD_TORCH and write == "swap_tensors" and form in ("in place", "backend"):
        pytest.skip("Dynamo keeps weak references to the parameters")
    model, fast = FORMS[form]()
    for index in (0, 3):
        before = fast(X)
        WRITES[write](model[index])
        assert_same_behaviour(fast, reference(model), X)
        assert not torch.allclose(before, fast(X), atol=1e-4)


@pytest.mark.skipif(IS_OLD_TORCH, reason="Dynamo keeps weak references to the parameters")
def test_weights_can_be_swapped_before_the_garbage_of_a_capture_is_collected():
    model, x = torch_ext.optimize(Streaming().eval(), inplace=True), torch.randn(2, 5, 16)
    with without_collections():
        model(x)
        torch.utils.swap_tensors(model.head.weight, nn.Parameter(torch.zeros(16, 16)))
        assert torch.equal(model(x)[0], model.head.bias.expand_as(x))


def lying_in_an_array(weight):
    array = weight.detach().numpy().copy()
    weight.data = torch.from_numpy(array)
    return array


ALIASES = {
    "NumPy": lambda weight: weight.detach().numpy(),
    "DLPack": lambda weight: torch.from_dlpack(weight.detach()),
    "from_numpy": lying_in_an_array,
    "data": lambda weight: weight.data,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("made_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_writes_through_an_alias_that_is_kept_are_followed(form, made_first, monkeypatch):
    for alias in ALIASES.values():
        model, fast = FORMS[form]()
        if not made_first:
            fast(X)
        views = [alias(model[index].weight) for index in (0, 3)]
        for row in range(2):
            fast(X)
            time.sleep(SETTLED)
            for _ in range(2):
                monkeypatch.setattr(weights, "_next_search", 0)
                fast(X)
            for view in views:
                view[row + 5] = 0.5
                assert_same_behaviour(fast, reference(model), X)


@pytest.mark.parametrize("form", FORMS)
def test_a_write_by_another_process_is_followed(form):
    model, fast = FORMS[form]()
    model.share_memory()
    for index in (0, 3):
        before = fast(X)
        if not (child := os.fork()):
            model[index].weight.detach().numpy()[5] = 1
            os._exit(0)
        os.waitpid(child, 0)
        assert_same_behaviour(fast, reference(model), X)
        assert not torch.equal(before, fast(X))


@pytest.mark.parametrize("form", ["in place", "backend"])
def test_what_a_weight_is_computed_from_is_followed(form):
    model, fast = FORMS[form]()
    parametrize.register_parametrization(model[0], "weight", Halved().eval())
    prune.random_unstructured(model[3], "weight", 0.3)
    for source in (model[0].parametrizations.weight.original, model[3].weight_orig, model[3].weight_mask):
        fast(X)
        source.data[5] = 0
        actual = fast(X)
        model[3].weight = model[3].weight_orig * model[3].weight_mask
        assert_near(actual, reference(model)(X), 1e-5)


def test_a_write_to_the_buffers_of_a_copy_is_followed():
    fast = torch_ext.optimize(network(), (X,))
    for runner in (fast, *scripted(copy.deepcopy(fast))):
        before = runner(X)
        runner.layer_3_weight.data[5] = 0
        assert torch.equal(runner(X)[:, 6:], before[:, 6:])
        assert runner(X)[:, 5].std() < 1e-6


def test_an_input_that_is_a_parameter_is_no_constant(builds):
    model, fast = FORMS["in place"]()
    x = nn.Parameter(X.clone())
    for _ in range(2):
        x.data[1, 5] += 1
        assert_same_behaviour(fast, reference(model), x)
    assert len(builds) == 1


def reads_no_weight(model):
    before = native.bytes_read_for_other_holders()
    model(X)
    return native.bytes_read_for_other_holders() == before


@pytest.mark.skipif(IS_OLD_TORCH, reason="older releases have no barrier for a mapped checkpoint")
def test_reading_a_model_leaves_it_as_fast(builds, monkeypatch, tmp_path):
    safetensors.torch.save_model(network(), tmp_path / "weights")
    model = torch_ext.optimize(network(), inplace=True)
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    model(X)
    assert reads_no_weight(model)
    kept = model.state_dict()
    torch.save(kept, tmp_path / "again")
    assert all(np.isfinite(each.numpy()).all() for each in kept.values())
    model(X)
    time.sleep(SETTLED)
    assert not reads_no_weight(model)
    monkeypatch.setattr(weights, "_next_search", 0)
    assert reads_no_weight(model)
    assert len(builds) == 1


def assigns(self, signal):
    self.history = signal[..., -2:].clone()


@pytest.mark.parametrize(
    ("update", "most_builds"),
    [
        (assigns, 1),
        (lambda self, signal: self.history.copy_(signal[..., -2:]), 1),
        (lambda self, signal: self.register_buffer("history", signal[..., -2:].clone()), 1),
        (lambda self, signal: self._buffers.update(history=signal[..., -2:].clone()), 3),
    ],
)
@pytest.mark.parametrize("form", ["in place", "backend"])
def test_a_buffer_that_forward_updates_is_an_input(form, update, most_builds, builds):
    def stream(self, chunk):
        update(self, signal := torch.cat([self.history, chunk], 2))
        return self.conv(signal)

    model = Lambda(stream, conv=nn.Conv1d(4, 4, 3))
    model.register_buffer("history", torch.zeros(1, 4, 2))
    plain = copy.deepcopy(model)
    fast = torch.compile(model, backend="torch_ext") if form == "backend" else torch_ext.optimize(model, inplace=True)
    for _ in range(8):
        assert_same_behaviour(fast, plain, torch.randn(1, 4, 9))
    assert len(builds) <= most_builds


MAKERS = {
    "float32": lambda model: torch_ext.optimize(model, (X,), inplace=True),
    "int8": lambda model: torch_ext.quantize(model, [X], inplace=True, progress=False),
    "a copy": lambda model: torch_ext.optimize(model, (X,)),
    "a quantized copy": lambda model: torch_ext.quantize(model, [X], progress=False),
    "backend": lambda model: torch.compile(model, backend="torch_ext"),
}


def live_weights():
    gc.collect()
    tensors = [each for each, _ in native.instances_of(torch.Tensor) if type(each) in (torch.Tensor, nn.Parameter)]
    return sum(each.shape in [(32, 16, 3, 3), (24, 32, 3, 3)] for each in tensors)


@pytest.mark.parametrize("maker", MAKERS)
def test_deleting_a_model_frees_what_was_made_for_it(maker):
    before = live_weights()
    torch_ext.clear_cache()
    model = network()
    fast, storage = MAKERS[maker](model), StorageWeakRef(model[3].weight.untyped_storage())
    fast(X)
    assert native.packed_bytes() > 0
    del model, fast
    gc.collect()
    if IS_OLD_TORCH and "copy" not in maker:
        native.forget_weights([])  # as the next new weight does
    assert (live_weights(), native.packed_bytes(), storage.expired()) == (before, 0, True)


@pytest.mark.parametrize("maker", ["float32", "int8"])
def test_restore_frees_what_was_made(maker):
    model = network()
    before = live_weights()
    torch_ext.clear_cache()
    MAKERS[maker](model)(X)
    graphs = [weakref.ref(each) for each in model._torch_ext.statistics._compiled]
    torch_ext.restore(model)
    assert live_weights() == before
    if IS_OLD_TORCH and maker == "int8":
        native.forget_weights([])  # as the next new weight does
    assert native.packed_bytes() == 0
    assert graphs and not any(each() for each in graphs)


def test_exit_is_quiet_when_a_copy_outlives_torch():
    code = "import torch, torch_ext\ntorch.kept = torch_ext.optimize(torch.nn.Linear(8, 8).eval(), (torch.ones(1, 8),))"
    assert "Exception ignored" not in run_python(code).stderr


@pytest.mark.skipif(IS_OLD_TORCH, reason="Dynamo keeps weak references to the parameters")
def test_a_failed_capture_keeps_none_of_its_callers_tensors():
    @torch.enable_grad()
    def step():
        outputs = model(torch.ones(2, 16))
        return weakref.ref(outputs)

    model = torch_ext.optimize(Lambda(lambda m, x: m.a(x) if x.sum() > 0 else x, a=nn.Linear(16, 16)), inplace=True)
    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
