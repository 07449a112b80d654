"""`optimize(model, inplace=True)`: the model stays what it was, and only gets faster."""

import contextlib
import copy
import gc
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from networks import ATEN_KERNELS, Lambda, Tiny, assert_same_behaviour, operators_run, ready, stages_run
from support import assert_near, scripted, traced
from torch import nn

from torch_ext import optimize, profile, quantize, report, restore
from torch_ext._frontend.dynamo_capture import DYNAMO_SETTINGS
from torch_ext._runtime import in_place

pytestmark = pytest.mark.filterwarnings("error:torch_ext")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
        self.head = nn.Linear(8, 4)
        self.gain = 1

    def features(self, x):
        return self.body(x)

    def forward(self, x, mask=None, pooled=True):
        y = self.features(x) * self.gain
        y = y if mask is None else y * mask
        return self.head(y.mean((2, 3))) if pooled else y


def twins(model=None):
    """One in place, and a plain one."""
    model = ready(model or Net())
    plain = copy.deepcopy(model)
    assert optimize(model, inplace=True) is model
    return model, plain


def assert_right_and_ours(model, plain, *args):
    assert_same_behaviour(model, plain, *args)
    names = set(operators_run(model, *args))
    assert "torch_ext::run_program" in names
    assert not ATEN_KERNELS & names


X = torch.randn(2, 3, 8, 8)


def test_the_model_keeps_its_class_state_and_methods():
    model, plain = twins()
    assert_right_and_ours(model, plain, X)
    assert type(model) is Net
    assert repr(model) == repr(plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_right_and_ours(model.features, plain.features, X)
    assert [name for name, _ in stages_run(model.features, X)][:2] == ["body.0", "body.3"]
    assert restore(model) is model
    assert [vars(each).keys() for each in model.modules()] == [vars(each).keys() for each in plain.modules()]
    assert "torch_ext::run_program" not in operators_run(model, X)


def test_other_sizes_keywords_and_attributes():
    model, plain = twins()
    for shape in [(1, 3, 8, 8), (2, 3, 9, 12), (3, 3, 5, 1)]:
        assert_right_and_ours(model, plain, torch.randn(shape))
    assert_same_behaviour(model, plain, X, mask=torch.rand(8, 8) > 0.5)
    model.gain = plain.gain = 3
    with torch.no_grad():
        actual, expected = (each(X, pooled=False) for each in (model, plain))
    assert_near(actual, expected, 1e-5)
    assert actual.stride() == expected.stride()


def test_a_bad_call_raises_as_it_did_and_spoils_no_later_one():
    model, plain = twins()
    with pytest.raises(RuntimeError, match="to have 3 channels"), torch.no_grad():
        model(torch.randn(2, 5, 8, 8))
    assert_right_and_ours(model, plain, X)
    assert "stays in Python" not in report(model)


CHANGES = {
    "new weights": lambda model: model.load_state_dict(ready(Net()).state_dict()),
    "weights that are assigned": lambda model: model.load_state_dict(ready(Net()).state_dict(), assign=True),
    "moved statistics": lambda model: model.body[1].running_mean.add_(1),
    "a write through data": lambda model: model.body[0].weight.data.mul_(2),
    "a replaced layer": lambda model: model.body.__setitem__(3, nn.Conv2d(8, 8, 3).eval()),
    "a deleted layer": lambda model: model.body.__delitem__(1),
    "a patched forward": lambda model: setattr(model.body[2], "forward", torch.tanh),
    "a larger filter": lambda model: setattr(model.body[3], "weight", nn.Parameter(torch.randn(8, 8, 3, 3))),
    "a larger filter through data": lambda model: setattr(model.body[3].weight, "data", torch.randn(8, 8, 3, 3)),
    "no bias": lambda model: setattr(model.body[3], "bias", None),
    "a stride": lambda model: setattr(model.body[0], "stride", (2, 2)),
    "a layout": lambda model: model.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_are_followed(change):
    model, plain = twins()
    assert_same_behaviour(model, plain, X)
    for each in (model, plain):
        torch.manual_seed(1)
        CHANGES[change](each)
    assert_right_and_ours(model, plain, X)


def test_other_dtypes_run_on_our_kernels_and_autocast_warns_once():
    model, plain = twins()
    assert_same_behaviour(model, plain, X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with torch.autocast("cpu"):
                assert_same_behaviour(model, plain, X, ours=False)
        assert_same_behaviour(model.double(), plain.double(), X.double())
        assert_same_behaviour(model.bfloat16(), plain.bfloat16(), X.bfloat16(), tolerance=3e-2)
    messages = [str(each.message) for each in caught if str(each.message).startswith("torch_ext")]
    assert len(messages) == 1 and "autocast" in messages[0]
    assert "x it runs under autocast" in report(model).splitlines()[2]


def test_hooks_fire_whenever_they_are_added():
    model, plain = twins()
    assert_same_behaviour(model, plain, X)
    seen = []
    handles = [each.body[2].register_forward_hook(lambda _, __, y: seen.append(y) or y + 1) for each in (model, plain)]
    for _ in range(3):
        assert_same_behaviour(model, plain, X)
    assert len(seen) == 6
    assert "aten::convolution" not in operators_run(model, X)
    for handle in handles:
        handle.remove()
    assert_right_and_ours(model, plain, X)


def test_training_runs_in_pytorch_and_its_results_are_followed():
    model, plain = twins()
    assert_same_behaviour(model, plain, X)
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.train().parameters(), 0.1)
        each(X).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_right_and_ours(model.eval(), plain.eval(), X)
    for each in (model, plain):
        each.body[1].train()
    assert_same_behaviour(model, plain, X)
    assert_near(model.body[1].running_mean, plain.body[1].running_mean)


def gradients(model, call):
    x = X.clone().requires_grad_()
    (first,) = torch.autograd.grad(call(model, x).relu_().square().sum(), x, create_graph=True)
    first.square().sum().backward()
    return [first, x.grad, *(each.grad for each in model.parameters())]


@pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: m(x, mask=x[:, :1] * 2), lambda m, x: m.features(x)])
def test_no_gradient_is_lost_in_eval_mode(call):
    model, plain = twins()
    torch.testing.assert_close(gradients(model, call), gradients(plain, call), rtol=1e-3, atol=1e-4)
    assert call(model, X).requires_grad
    with torch.profiler.profile() as recorded:
        call(model, X)
    assert "aten::convolution" not in [event.name for event in recorded.events()]


def test_a_graph_that_draws_random_numbers_is_not_run_twice():
    model, plain = twins(Lambda(lambda m, x: (y := m.conv(x)) * torch.rand(y.shape), conv=nn.Conv2d(3, 4, 1)))
    for each in (model, plain):
        torch.manual_seed(0)
        each(X).sum().backward()
    assert_near(model.conv.weight.grad, plain.conv.weight.grad)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fast_and_independent(duplicate):
    model, plain = twins()
    assert_same_behaviour(model, plain, X)
    other = duplicate(model)
    model.head.bias.data += 1
    restore(model)
    assert_right_and_ours(other, plain, X)


def test_a_branch_on_values_leaves_only_that_module_in_python():
    body = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    model, plain = twins(Lambda(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), a=body, b=nn.Conv2d(3, 3, 3)))
    for x in (X.abs(), -X.abs()):
        assert_right_and_ours(model, plain, x)
    model.b = plain.b = nn.Conv2d(3, 5, 1).eval()
    assert "aten::convolution" in operators_run(plain, -X.abs())
    assert_right_and_ours(model, plain, -X.abs())
    assert "The model stays in Python" in report(model)


def test_captures_are_bounded(monkeypatch):
    monkeypatch.setattr(in_place, "MOST_CAPTURES", 2)
    model, plain = twins()
    with pytest.warns(UserWarning, match="captured 2 times") as caught:
        for gain in range(5):
            model.gain = plain.gain = gain + 1
            assert_same_behaviour(model, plain, X)
    assert len([each for each in caught if "torch_ext" in str(each.message)]) == 1
    other, plain = twins()  # of the same class
    assert_right_and_ours(other, plain, X)


def test_other_tools_see_the_plain_model():
    model, plain = twins()
    assert_same_behaviour(model, plain, X)
    for tool in (torch.export.export(model, (X,)).module(), torch.compile(model, backend="eager", fullgraph=True)):
        assert_same_behaviour(tool, plain, X, ours=False)
    for runner in traced(model, X):
        assert_same_behaviour(runner, plain, X, ours=False)
    for runner in (*scripted(model.body), torch.fx.symbolic_trace(model.body)):
        assert_same_behaviour(runner, plain.body, X, ours=isinstance(runner, torch.fx.GraphModule))
    assert_same_behaviour(optimize(model, (X,)), plain, X)
    assert_same_behaviour(quantize(model, [X], progress=False), plain, X, tolerance=0.1)
    with pytest.warns(UserWarning, match="function transform"):
        assert_near(torch.func.jacrev(model)(X), torch.func.jacrev(plain)(X))


def test_threads_share_a_model_and_leave_dynamo_as_it_was():
    settings = {
        name: getattr(torch._dynamo.config, name) for name in DYNAMO_SETTINGS if hasattr(torch._dynamo.config, name)
    }
    model, plain = twins()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda size: assert_same_behaviour(model, plain, torch.randn(2, 3, size, 8)), range(4, 13)))
    assert settings == {name: getattr(torch._dynamo.config, name) for name in settings}
    assert "stays in Python" not in report(model)


def test_memory_goes_with_the_model():
    model, plain = twins()
    assert_same_behaviour(model, plain, X)
    weight = weakref.ref(model.body[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_recurrent_layers_and_functional_calls():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.lstm = nn.Parameter(torch.randn(6, 3, 8, 1)), nn.LSTM(6, 5)

        def forward(self, x):
            return self.lstm(F.conv2d(x, self.weight)[:, :, 0].permute(2, 0, 1))

    model, plain = twins(Reader())
    for width in (8, 5, 11):
        x = torch.randn(2, 3, 8, width)
        assert_same_behaviour(model, plain, x)
        assert "aten::convolution" not in operators_run(model, x)


def test_an_example_warms_up_and_the_report_says_what_runs_where():
    model = ready(Tiny())
    assert "yet" in report(optimize(model, inplace=True))
    optimize(model, (X,), inplace=True)
    assert report(model).splitlines()[0] == "100% of the model's work runs on torch_ext."
    assert "stem.0: fused_conv2d + batch_norm + relu" in report(model)
    assert "stem.0" in [row.name for row in profile(model, (X,))]

    product = Lambda(
        lambda m, x: (y := m.conv(x)).flatten(2).double() @ y[0].flatten(1).T[None, None].double(),
        conv=nn.Conv2d(3, 12, 1),
    )
    for result in (optimize(product, (X,)), optimize(product, (X,), inplace=True)):
        share, rest, fallbacks = report(result).splitlines()[:3]
        assert 20 < int(share.partition("%")[0]) < 70
        assert "matmul" in rest
    assert "1 x it is neither in float32" in fallbacks


def test_misuse_is_named():
    with pytest.raises(ValueError, match="training mode"):
        optimize(Net(), (X,), inplace=True)
    with pytest.raises(ValueError, match="no result of optimize"):
        report(Net())
    with pytest.raises(ValueError, match="copy"):
        restore(optimize(ready(Net()), (X,)))
    with pytest.raises(ValueError, match="compiled already"):
        optimize(torch.compile(Net()), inplace=True)


@torch.no_grad()
def test_a_question_about_strides_gets_the_real_answer():
    model = Lambda(
        lambda self, x: (lambda y: self.conv(y + y.is_contiguous()))(self.norm(x)),
        norm=nn.GroupNorm(1, 4),
        conv=nn.Conv2d(4, 4, 1),
    ).eval()
    x = torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    expected = model(x)
    assert_near(optimize(model, inplace=True)(x), expected)


@pytest.mark.parametrize("reshape", [lambda x: x.swapaxes_(2, 3), lambda x: x.unsqueeze_(0)[0]])
@torch.no_grad()
def test_an_argument_that_is_reshaped_in_place_stays_so(reshape):
    model, plain = twins(Lambda(lambda self, x: self.conv(reshape(x)), conv=nn.Conv2d(3, 4, 3)))
    for _ in range(2):
        ours = torch.randn(2, 3, 6, 8)
        theirs = ours.clone()
        assert_near(model(ours), plain(theirs))
        assert ours.stride() == theirs.stride()
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN, nn.LSTM])
@pytest.mark.parametrize("options", [{"batch_first": True}, {"num_layers": 2, "bidirectional": True}])
def test_a_recurrent_layer_takes_any_length_after_one_capture(kind, options):
    width = 32 if options.get("bidirectional") else 16
    model = Lambda(lambda m, x: (m.head((y := m.rnn(x))[0]), y), rnn=kind(8, 16, **options), head=nn.Linear(width, 4))
    fast = optimize(copy.deepcopy(model), inplace=True)
    for length in (5, 8, 11, 60):
        x = torch.randn(2, length, 8)
        assert_same_behaviour(fast, model, x if options.get("batch_first") else x.transpose(0, 1).contiguous())
    assert len(fast._torch_ext.statistics.graphs) == 1 and "stays in Python" not in report(fast)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block[0], "dilation", (2, 2)),
        lambda block: setattr(block[0], "padding_mode", "reflect"),
        lambda block: setattr(block[0], "bias", None),
        lambda block: setattr(block[1], "eps", 0.5),
        lambda block: setattr(block[2], "min_val", -1.0),
        lambda block: setattr(block[2], "forward", torch.neg),
        lambda block: setattr(block[2], "__class__", nn.Tanh),
        lambda block: block[1].register_forward_hook(lambda _, x, y: -y),
        lambda block: block.append(nn.Sigmoid().eval()),
        lambda block: block._modules.update({"0": block._modules.pop("0")}),
        lambda block: block.pop(1),
    ],
)
@torch.no_grad()
def test_a_change_deep_inside_a_model_is_followed(change):
    blocks = (nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU6()) for _ in range(2))
    model, x = ready(nn.Sequential(*blocks)), torch.randn(1, 4, 9, 9)
    fast = optimize(copy.deepcopy(model), (x,), inplace=True)
    before = fast(x)
    for each in (model, fast):
        change(each[1])
    assert_same_behaviour(fast, model, x)
    assert before.shape != fast(x).shape or not torch.allclose(before, fast(x))


@torch.no_grad()
def test_a_check_of_a_whole_tensor_stays_in_the_graph_and_still_raises():
    def forward(self, call):
        torch._check_tensor_all(call[1].sum() == call[0].size(0))
        return self.a(call[0])

    model, x = Lambda(forward, a=nn.Linear(8, 8)), torch.randn(5, 8)
    fast = optimize(copy.deepcopy(model), inplace=True, fallback="error")
    assert_same_behaviour(fast, model, (x, torch.tensor([2, 3])))
    with pytest.raises(RuntimeError, match="Expected cond to be True"):
        fast((x, torch.tensor([3, 3])))


@pytest.mark.parametrize("enabled", [False, True])
def test_only_autocast_that_is_on_leaves_a_layer_to_pytorch(enabled):
    def forward(self, x):
        with torch.autocast("cpu", enabled=enabled):
            return (y := self.a(x)) @ y.mT

    model, x = Lambda(forward, a=nn.Linear(8, 8)), torch.randn(2, 8, 8)
    fast = optimize(copy.deepcopy(model), inplace=True)
    with pytest.warns(UserWarning, match="autocast") if enabled else contextlib.nullcontext():
        assert_same_behaviour(fast, model, x, ours=not enabled)
    assert report(fast).startswith("0%" if enabled else "100%")
