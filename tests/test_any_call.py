"""The copy that `optimize` returns takes the model's place: at other sizes, with other keywords, and in parts."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from networks import Lambda, Tiny, assert_same_behaviour, operators_run, ready
from support import as_saved, assert_near
from torch import nn

from torch_ext import optimize, report

X = torch.randn(1, 3, 8, 8)


def conv():
    return nn.Conv2d(3, 4, 3, padding=1)


SIZES = {
    "maps that shrink to 1": lambda m, x: (y := F.max_pool2d(m.a(x), 8)) + y.relu() * y.mean((2, 3), keepdim=True),
    "len": lambda m, x: m.a(x).amax((2, 3)).reshape(len(x), 2, 2),
    "squeeze": lambda m, x: m.a(x).mean((2, 3), keepdim=True).squeeze() * 2,
    "pooling over the map": lambda m, x: F.avg_pool2d(y := m.a(x), y.shape[2:]),
    "a grid": lambda m, x: m.a(x) * torch.linspace(-1, 1, x.shape[3]),
    "a slice of a batch": lambda m, x: (y := m.a(x)[:, None, 1:]).reshape(y.shape[0], -1),
}


@pytest.mark.parametrize("kind", SIZES)
def test_one_saved_graph_takes_any_size(kind):
    model = Lambda(SIZES[kind], a=conv())
    saved = as_saved(optimize(model, (X,)))
    for shape in [(1, 3, 8, 8), (3, 3, 8, 25), (1, 3, 17, 32)]:
        assert_same_behaviour(saved, model, torch.randn(shape))
    assert "len" not in globals()


def tiny_bert():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    return transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()


def words(batch, length):
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": torch.ones(batch, length).long().triu()}


def test_a_transformer_takes_any_batch_and_keywords_that_change_nothing():
    model = tiny_bert()
    fast = optimize(model, example_kwargs=words(1, 6))
    assert (fast.device, fast.dtype) == (model.device, model.dtype)
    for call in (words(1, 9), words(3, 5)):
        assert_same_behaviour(pickle.loads(pickle.dumps(fast)), model, **call)
        assert_same_behaviour(fast, model, **call, return_dict=True, output_attentions=False, position_ids=None)
    assert report(fast).splitlines()[2].endswith("none.")
    for changing in (
        {"output_hidden_states": True},
        {"return_dict": False},
        {"token_type_ids": torch.ones(1, 9).long()},
    ):
        with pytest.raises(ValueError, match="inplace=True"):
            fast(**words(1, 9), **changing)
    with pytest.raises(AttributeError, match="inplace=True"):
        fast.get_input_embeddings()


def test_defaults_may_be_spelt_out():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = conv()

        def forward(self, x, gain=1, verbose=False, finish=lambda y: y):
            return finish(self.a(x) * gain)

    model = Model().eval()
    fast = optimize(model, (X,))
    for runner in (fast, pickle.loads(pickle.dumps(fast))):
        assert_same_behaviour(runner, model, X, 1, verbose=False)
    assert_same_behaviour(copy.deepcopy(fast), model, x=X, verbose=True)
    assert_same_behaviour(as_saved(fast), model, X)
    with pytest.raises(ValueError, match="argument 'gain'"):
        fast(X, gain=2)


def test_another_path_is_captured_anew_for_as_long_as_the_weights_stay():
    model = Lambda(lambda m, x: m.a(x) if x.size(2) < 10 else -m.a(x), a=conv())
    fast, large = optimize(model, (X,)), torch.randn(1, 3, 12, 8)
    for runner in (fast, copy.deepcopy(fast)):
        assert_same_behaviour(runner, model, large)
        assert "aten::convolution" not in operators_run(runner, large)
    assert "2 x a size" in report(fast)
    fast.load_state_dict({name: x + 1 if x.is_floating_point() else x for name, x in fast.state_dict().items()})
    with pytest.raises(RuntimeError, match=r"x\.size\(2\) <= 9") as refusal:
        fast(large)
    assert len(str(refusal.value).splitlines()) == 1


@pytest.mark.slow
def test_swin_takes_other_sizes():
    model = torchvision.models.swin_t().eval()
    fast = optimize(model, (torch.randn(1, 3, 224, 224),))
    assert_same_behaviour(as_saved(fast), model, torch.randn(2, 3, 160, 200))
    large = torch.randn(1, 3, 256, 320)
    assert_same_behaviour(fast, model, large)
    with pytest.raises(RuntimeError, match="was optimized for") as refusal:
        pickle.loads(pickle.dumps(fast))(large)
    assert len(str(refusal.value)) < 250


class Cached(nn.Module):
    """It keeps state, and so comes back in parts, which share their activation."""

    def __init__(self):
        super().__init__()
        shared = nn.SiLU(inplace=True)
        self.first, self.second = nn.Sequential(conv(), shared), nn.Sequential(nn.Conv2d(4, 4, 1), shared)
        self.act, self.last = shared, Tiny(8)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.last(self.act(self.second(self.first(x)) * 2)[:, :3])


def test_a_model_in_parts_can_be_exported(tmp_path):
    model = ready(Cached())
    fast = optimize(model, (X,))
    assert type(fast) is Cached
    x, free = torch.randn(2, 3, 12, 12), torch.export.Dim.AUTO
    torch.export.save(torch.export.export(fast, (x,), dynamic_shapes=({0: free},)), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert_near(loaded(x := torch.randn(3, 3, 12, 12)), model(x).detach(), 1e-5)
    assert "aten::convolution" not in operators_run(loaded, x)


@pytest.mark.parametrize("flat", [lambda y: y.flatten(1), lambda y: y.view(len(y), -1), lambda y: y.reshape(1, 1, -1)])
def test_an_image_that_shrinks_to_one_pixel_can_be_flattened(flat):
    model = ready(Lambda(lambda self, x: flat(self.conv(x)), conv=nn.Conv2d(3, 4, 3, stride=2)))
    fast = optimize(model, (torch.randn(2, 3, 4, 4),))
    for shape in [(2, 3, 4, 4), (1, 3, 3, 4), (3, 3, 9, 7)]:
        x = torch.randn(shape)
        assert_near(fast(x), model(x))


def test_a_long_capture_shows_progress(monkeypatch, capsys):
    optimize(Lambda(SIZES["len"], a=conv()), (X,))
    capsys.readouterr()
    monkeypatch.setattr("torch_ext._frontend.progress.PATIENCE", 0.01)
    optimize(ready(Tiny()), (X,))
    assert "torch_ext: capturing Tiny" in capsys.readouterr().err
