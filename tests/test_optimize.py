import copy
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from networks import ATEN_KERNELS, Lambda, Tiny, assert_same_behaviour, operators_run, ready, stages_run
from support import as_saved, assert_same, channels_last, needs_torchscript, scripted, traced
from torch import nn

from torch_ext import optimize

X = torch.randn(1, 3, 20, 20)


def conv(inputs=3, outputs=8, **options):
    return nn.Conv2d(inputs, outputs, 3, **{"padding": 1, **options})


def test_everything_is_fused_at_any_batch_and_size_and_the_model_is_untouched():
    model = ready(Tiny())
    before = copy.deepcopy(model.state_dict())
    fast = optimize(model, (X,))
    assert "Left to PyTorch" not in fast.report
    assert "stem.0: fused_conv2d + batch_norm + relu" in fast.report
    rng = random.Random(0)
    for _ in range(25):
        x = torch.randn(rng.randint(1, 3), 3, rng.randint(1, 70), rng.randint(1, 70))
        assert_same_behaviour(fast, model, x)
    assert not ATEN_KERNELS & set(operators_run(fast, x))
    assert_same(model.state_dict(), before)
    expected = fast(X)
    model.head.weight.data.zero_()
    assert_same(fast(X), expected)


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(True),
        nn.ReLU6(True),
        nn.LeakyReLU(0.2),
        nn.Hardswish(True),
        nn.SiLU(True),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.Sigmoid(),
    ],
    ids=str,
)
def test_padding_norm_residual_and_activation_become_one_call(activation):
    layers = nn.Sequential(nn.ZeroPad2d((2, 0, 1, 1)), conv(3, 3, padding=0), nn.BatchNorm2d(3))
    model = Lambda(lambda self, x: self.activation(self.layers(x) + x), layers=layers, activation=activation)
    fast = optimize(model, (X,))
    x = torch.randn(2, 3, 9, 12) * 4
    x[0, 0, 4, 4] = float("nan")
    assert_same_behaviour(fast, model, x)
    assert [name for name, algorithm in stages_run(fast, x) if algorithm != "copy"] == ["layers.1"]
    assert "Left to PyTorch" not in fast.report


def aliased_write(self, x):
    y = self.a(x)
    half = y[:, :4]
    y.relu_()
    half.mul_(3)
    return y, half + 1


TRAPS = {
    "a value that two layers read": lambda self, x: (lambda y: (y.relu(), self.norm(y), y))(self.a(x)),
    "an activation before the norm": lambda self, x: self.norm(self.a(x).relu()),
    "a norm after the residual": lambda self, x: self.norm(self.a(x) + self.b(x)),
    "a scaled residual": lambda self, x: torch.add(self.a(x), self.b(x), alpha=2),
    "a broadcast residual": lambda self, x: self.a(x) + self.b(x).mean(3, keepdim=True),
    "a value added to itself": lambda self, x: (lambda y: y + y)(self.a(x)),
    "a constant that varies along the row": lambda self, x: self.a(x)[..., :8] * torch.arange(8.0),
    "arithmetic with constants": lambda self, x: (1 - (self.a((x - 0.5) / 0.2) * 2 - 1) / 4).clamp(min=0.1),
    "padding that is not zero": lambda self, x: (
        self.a(F.pad(x, (1, 1, 1, 1), value=2.0)) + self.b(F.pad(x, (1,) * 4, "reflect"))
    ),
    "padding that crops": lambda self, x: self.a(F.pad(x, (-1, 2, 0, 1))),
    "one layer used twice": lambda self, x: self.norm(self.a(x)) + self.a(x.flip(3)),
    "a write through a view": aliased_write,
    "a view of a layer's result": lambda self, x: self.a(x).view(x.size(0), -1),
    "resizing to the input": lambda self, x: F.interpolate(F.max_pool2d(self.a(x), 2), x.shape[2:], mode="bilinear"),
    "weights made from the input": lambda self, x: F.conv2d(x, self.a.weight * x.mean()),
    "attention": lambda self, x: (lambda y: (y @ y.mT).softmax(-1) @ y)(self.a(x)),
    "a linear layer on pixels": lambda self, x: F.gelu(self.linear(self.a(x).permute(0, 2, 3, 1))) * self.linear.bias,
    "a transposed convolution": lambda self, x: self.norm(self.up(self.a(x))).relu(),
    "nested outputs": lambda self, x: (self.a(x), (x, self.b(x).amax(1))),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_rewriting_keeps_the_meaning_of(trap):
    layers = {
        "a": conv(),
        "b": conv(),
        "norm": nn.BatchNorm2d(8),
        "linear": nn.Linear(8, 8),
        "up": nn.ConvTranspose2d(8, 8, 4, 2, 1),
    }
    model = Lambda(TRAPS[trap], **layers)
    fast = optimize(model, (X,))
    assert fast.report.startswith("The model runs as one graph")
    for runner in (fast, *traced(fast, X)):
        assert_same_behaviour(runner, model, torch.randn(3, 3, 13, 16))


def test_outputs_have_the_layout_that_the_model_gave():
    model = conv().eval()
    for x in (X, channels_last(X)):
        assert optimize(model, (x,))(x).stride() == model(x).stride()


def test_other_dtypes():
    double = ready(Tiny()).double()
    assert_same_behaviour(optimize(double, (X.double(),)), double, X.double(), tolerance=1e-12)
    mixed = Lambda(lambda self, x: self.b(self.a(x).bfloat16()).float(), a=conv(), b=conv(8).bfloat16())
    fast = optimize(mixed, (X,))
    assert "Left to PyTorch" not in fast.report
    assert_same_behaviour(fast, mixed, X, tolerance=2e-2)


class Options(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, image, others, flip=False, *, gain=1.0):
        y = self.conv(image + others["shift"]) * gain
        return y.flip(2) if flip else y


def test_several_inputs_work_and_a_changed_option_raises():
    model, others = Options().eval(), {"shift": torch.randn(1, 3, 1, 1)}
    fast = optimize(model, (X, others), {"gain": 2.0})
    assert_same_behaviour(fast, model, others=others, image=X[..., :9], gain=2.0, flip=False)
    for name, changed in [("gain", {}), ("gain", {"gain": 3.0}), ("flip", {"gain": 2.0, "flip": True})]:
        with pytest.raises(ValueError, match=f"argument '{name}'"):
            fast(X, others, **changed)


BRANCHES = {
    "size": (lambda x: x.size(2) > 16, (2, 3, 17, 5), (1, 3, 16, 20)),
    "parity": (lambda x: x.size(3) % 2 == 0, (2, 3, 7, 8), (1, 3, 20, 21)),
    "batch of one": (lambda x: x.size(0) == 1, (1, 3, 7, 8), (2, 3, 20, 20)),
    "height of one": (lambda x: x.size(2) != 1, (2, 3, 7, 8), (1, 3, 1, 20)),
    "longest side": (lambda x: max(x.shape[2:]) > 10, (2, 3, 4, 11), (1, 3, 9, 10)),
    "rank after a squeeze": (lambda x: x[0].squeeze().dim() == 3, (2, 3, 7, 8), (1, 3, 1, 20)),
    "square": (lambda x: x.size(2) == x.size(3), (2, 3, 9, 9), (1, 3, 20, 21)),
    "size as a number": (lambda x: int(x.size(3)) == 20, (2, 3, 9, 20), (1, 3, 20, 21)),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_saved_graph_refuses_the_sizes_that_take_another_path(branch):
    condition, same_path, other_path = BRANCHES[branch]
    model = Lambda(lambda self, x: self.a(x) if condition(x) else -self.a(x), a=conv())
    fast = optimize(model, (X,))
    for shape in (same_path, other_path):
        assert_same_behaviour(fast, model, torch.randn(shape))
    for runner in (
        pickle.loads(pickle.dumps(fast)),
        *scripted(fast),
        *(torch.jit.freeze(trace) for trace in traced(fast, X)),
    ):
        for _ in range(3):  # TorchScript optimizes on later runs
            assert_same_behaviour(runner, model, torch.randn(same_path))
            with pytest.raises(RuntimeError, match="this model was optimized for x of size"):
                runner(torch.randn(other_path))


@pytest.mark.parametrize(
    ("cut", "same_bounds", "other_bounds"),
    [
        (lambda y: y[:, :, :6], 30, 4),
        (lambda y: y[:, :, -6:], 30, 4),
        (lambda y: y[:, :, :30], 4, 40),
        (lambda y: y[:, :, 6:], 30, 4),
        (lambda y: y.tensor_split([6], 2)[0], 30, 4),
    ],
)
def test_the_size_of_a_slice_is_never_taken_from_the_example(cut, same_bounds, other_bounds):
    model = Lambda(lambda self, x: self.a(x) * cut(x).size(2), a=conv())
    fast = optimize(model, (torch.randn(2, 3, 12, 12),))
    assert_same_behaviour(fast, model, torch.randn(1, 3, same_bounds, 5))
    with pytest.raises(RuntimeError, match="this model was optimized for x of size"):
        as_saved(fast)(torch.randn(1, 3, other_bounds, 5))


def pads_like_tensorflow(self, x):
    for layer in self.layers:
        rows, columns = (max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
        x = layer(F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)))
    return x


def test_padding_that_depends_on_the_size_stays_in_one_graph():
    model = Lambda(pads_like_tensorflow, layers=nn.ModuleList(nn.Conv2d(3, 3, 3, 2) for _ in range(5)))
    fast = optimize(model, (torch.randn(1, 3, 96, 96),))
    assert "The model runs as one graph, for x of size [any, 3, any, any]." in fast.report
    for runner in (fast, *scripted(fast)):
        for height, width in [(1, 33), (64, 65), (127, 50)]:
            assert_same_behaviour(runner, model, torch.randn(2, 3, height, width))


def test_sizes_too_tangled_to_follow_leave_the_parts_dynamic():
    def tangles(self, x):
        for _ in range(6):
            x = F.pad(x, (0, x.size(2) % 3, 0, x.size(3) % 5))
        return self.a(x)

    model = Lambda(tangles, a=conv())
    fast = optimize(model, (X,))
    assert "too much arithmetic on sizes" in fast.report
    x = torch.randn(3, 3, 20, 31)
    assert_same_behaviour(fast, model, x)
    assert "torch_ext::conv" in operators_run(fast, x)


def reads_the_image_between(self, x):
    y = self.a(x).relu()
    return self.b(y) * y


def shuffles_two_branches(self, x):
    y = torch.cat([self.a(x).relu(), self.b(x).relu()], 1)
    return y.view(y.size(0), 2, 8, *y.shape[2:]).transpose(1, 2).contiguous().view(y.shape)


def test_a_shuffle_of_two_convolutions_is_not_left_to_pytorch():
    model = Lambda(shuffles_two_branches, a=conv(), b=conv())
    fast = optimize(model, (X,))
    assert "torch_ext::interleave" in operators_run(fast, X)
    assert_same_behaviour(fast, model, X)


def test_layers_stay_apart_if_something_else_reads_the_first():
    model = Lambda(reads_the_image_between, a=conv(), b=nn.Conv2d(8, 8, 3, padding=1, groups=8))
    fast = optimize(model, (X,))
    assert [name for name, _ in stages_run(fast, X)][:2] == ["a", "b"]
    assert_same_behaviour(fast, model, X)


@pytest.mark.parametrize(("padding", "first"), [(0, "1"), (1, "0")])
def test_an_average_moves_before_a_1x1_convolution_unless_it_pads(padding, first):
    model = ready(nn.Sequential(nn.Conv2d(3, 8, 1), nn.AvgPool2d(3, 2, padding, ceil_mode=True)))
    fast = optimize(model, (X,))
    x = torch.randn(2, 3, 14, 9)
    assert_same_behaviour(fast, model, x)
    assert next(name for name, _ in stages_run(fast, x) if name) == first


def remembers(self, x):
    self.previous = self.a(x) + getattr(self, "previous", 0)
    return self.previous


def counts_in_a_buffer(self, x):
    self.norm.num_batches_tracked += 1
    return self.a(x) * (self.norm.num_batches_tracked > 3)


@pytest.mark.parametrize("function", [remembers, counts_in_a_buffer])
def test_state_is_kept_and_starts_where_the_models_stood(function):
    model = Lambda(function, a=conv(), norm=nn.BatchNorm2d(1))
    fast = optimize(model, (X,))
    assert "in forward" in fast.report
    for _ in range(5):
        assert_same_behaviour(fast, model, X)
    assert "torch_ext::conv" in operators_run(fast, X)


def test_a_branch_on_values_stays_in_python():
    model = Lambda(lambda self, x: self.a(x) if x.sum() > 0 else self.a(x).relu() * self.a.out_channels, a=conv())
    fast = optimize(model, (X.abs(),))
    assert "branches on the values" in fast.report
    for x in (X.abs(), -X.abs()):
        assert_same_behaviour(fast, model, x)


def branches_on_types(self, x):
    y = self.a(x) if isinstance(self.a, nn.Conv2d) else -self.a(x)
    return self.b(y)


@needs_torchscript
def test_parts_keep_their_type_and_survive_copying():
    model = Lambda(branches_on_types, a=conv(), b=torch.jit.script(conv(8).eval()))
    fast = optimize(model, (X,))
    assert "a runs as one graph" in fast.report
    for runner in (fast, copy.deepcopy(fast)):
        assert_same_behaviour(runner, model, X)
    assert_same_behaviour(pickle.loads(pickle.dumps(fast.a)), model.a, X)


def test_hooks_go_on_firing():
    class Recorder(list):
        def hook(self, module, inputs, output):
            self.append(output)
            return output * 2

    model, seen = ready(Tiny()), Recorder()
    model.stem.register_forward_hook(seen.hook)
    fast = optimize(model, (X,))
    assert "'stem' has hooks" in fast.report
    assert not seen
    assert_same_behaviour(fast, model, X)
    assert len(seen) == 2


def test_a_model_that_reads_what_its_own_hooks_recorded():
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.found = Tiny(), {}
            self.net.stem.register_forward_hook(lambda module, inputs, output: self.found.update(stem=output))

        def forward(self, x):
            return self.net(x), self.found["stem"]

    model = ready(Features())
    fast = optimize(model, (X,))
    assert not model.found
    assert_same_behaviour(fast, model, torch.randn(2, 3, 9, 9))


def test_models_that_cannot_be_taken_say_what_to_do():
    with pytest.raises(ValueError, match=r"training mode. Call model.eval\(\)"):
        optimize(Tiny(), (X,))
    for model in scripted(Tiny().eval()):
        with pytest.raises(TypeError, match="already TorchScript"):
            optimize(model, (X,))
    with pytest.raises(ValueError, match="give an example"):
        optimize(Tiny().eval())


def test_works_inside_inference_mode_and_backward_raises():
    with torch.inference_mode():
        model, x = ready(Tiny()), torch.randn(1, 3, 20, 20)
        fast = optimize(model, (x,))
        assert_same_behaviour(fast, model, x)
    with pytest.raises(RuntimeError, match="not implemented"):
        fast(torch.randn(1, 3, 20, 20, requires_grad=True)).sum().backward()
