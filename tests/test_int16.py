import copy
import io
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from networks import Lambda, Tiny, ready
from support import (
    TARGETS,
    assert_near,
    assert_same,
    ops,
    random_conv,
    reference_conv,
    scrambled,
    scripted,
    unit_filter,
)
from torch import nn

import torch_ext
from benchmarks import pretrained
from torch_ext import optimize
from torch_ext._library import native

ROUNDED = [name for name in native.algorithms() if name == "direct" or name.startswith("winograd")]
pytestmark = pytest.mark.usefixtures("no_grad")


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.double().norm())


def algorithms(call):
    native.start_timing()
    try:
        call()
    finally:
        stages = native.stop_timing()
    return [stage.algorithm for stage in stages]


def step(text, inputs, weights=None):
    lines = [
        "torch_ext program 2",
        *["input"] * len(inputs),
        f"{text} int16=1",
        f"output inputs={len(inputs)} planar=0",
    ]
    return ops.run_program("\n".join(lines), inputs, weights)[0]


def conv(x, w, stride=(1, 1), padding=(1, 1, 1, 1), dilation=(1, 1), more=""):
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    fields = " ".join(f"{name}={','.join(map(str, values))}" for name, values in window.items())
    return step(f"conv inputs=0 weight=0 groups=1 {fields}{more}", [x], [w])


def linear(x, w):
    native.force_algorithm("direct")  # which also forces int16, where a target would not gain from it
    return step("linear inputs=0 weight=0", [x], [w])


def attention(q, k, v, causal=False):
    native.force_algorithm("direct")
    heads, scale = q.size(1), q.size(3) ** -0.5
    text = f"attention inputs=0,1,2 heads={heads},{heads},{heads} factor={scale} causal={int(causal)} spelt_out=0"
    return step(text, [q, k, v]).unflatten(2, (heads, -1)).transpose(1, 2)


@pytest.mark.parametrize("algorithm", ["direct", "winograd_4x4"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_wide_groups_are_rounded_each_on_its_own(target, algorithm, layout):
    native.force_algorithm(algorithm)
    layers = [nn.Conv2d(120, 150, 3, padding=1, groups=3), nn.PReLU(150)]
    model = Lambda(lambda m, pair: m.b(m.a(pair[0]) + pair[1]), a=layers[0], b=layers[1]).requires_grad_(False)
    layers[1].weight.uniform_()
    x, y = torch.randn(2, 120, 9, 11).to(memory_format=layout), torch.randn(2, 150, 9, 11) / 99
    x[:, :40] *= 1000
    fast = optimize(model, ([x, y],), precision="int16")
    for actual, expected in zip(fast([x, y]).chunk(3, 1), model([x, y]).chunk(3, 1), strict=True):
        assert 1e-5 < (actual - expected).norm() / expected.norm() < 1e-3


@pytest.mark.parametrize("algorithm", ROUNDED)
def test_random_convolutions(target, algorithm):
    native.force_algorithm(algorithm)
    rng, ran = random.Random(algorithm), set()
    for index in range(16):
        case = random_conv(rng, rng.choice([2, 2, 3]), unit_stride=index % 2)
        x, w = torch.randn(case.input[0], case.weight[1], *case.input[2:]), unit_filter(case.weight)
        window = case.window[:3]
        ran.update(algorithms(lambda: conv(x, w, *window)))  # noqa: B023
        assert_near(conv(scrambled(rng, x), scrambled(rng, w), *window), reference_conv(x, w, None, *window), 2e-3)
    assert f"int16 {algorithm}" in ran


@pytest.mark.parametrize("depth", [1, 2, 31, 512, 513, 1030, 5000])
def test_no_sum_overflows(target, depth):
    """Parallel vectors give the largest sum that their norms allow."""
    vectors = torch.stack([torch.ones(depth), torch.randn(depth), torch.rand(depth) ** 9, torch.eye(1, depth)[0]])
    both = torch.cat([vectors, -vectors, vectors.sign()])
    exact = both.double() @ both.double().T
    bound = both.norm(dim=1)[:, None] * both.norm(dim=1)
    assert ((linear(both, both) - exact).abs() <= 1e-2 * bound).all()


def test_each_row_and_column_keeps_its_own_accuracy(target):
    rows = torch.tensor([0, 1e-36, 1e-25, 1e-15, 1e-9, 1, 1e9, 1e18, 1e19, 1e30, 1e33]).view(-1, 1)
    x, w = torch.randn(len(rows), 200) * rows, unit_filter((40, 200))
    actual, exact = linear(x, w), x.double() @ w.double().T
    assert not actual[0].any()
    assert all(error(*pair) < 3e-4 for pair in zip(actual[1:], exact[1:], strict=True))
    for columns in (rows[:-2], rows):
        x, w = torch.randn(40, 200), unit_filter((len(columns), 200)) * columns
        actual, exact = linear(x, w).T, w.double() @ x.double().T
        assert not actual[0].any()
        assert all(error(*pair) < 2e-3 for pair in zip(actual[1:], exact[1:], strict=True))


@pytest.mark.parametrize("algorithm", ["direct", "winograd_4x4"])
@pytest.mark.parametrize(("input_factor", "weight_factor"), [(1e4, 1), (1e4, 1e-4), (1e4, 0), (1e-4, 1e4)])
def test_one_outlier_channel(algorithm, input_factor, weight_factor):
    native.force_algorithm(algorithm)
    x, w = torch.randn(1, 48, 12, 12), unit_filter((32, 48, 3, 3))
    x[:, 5] *= input_factor
    w[:, 5] *= weight_factor
    assert error(conv(x, w), reference_conv(x, w, None, 1, [1])) < 1e-3


@pytest.mark.parametrize("algorithm", ["direct", "winograd_2x2", "winograd_4x4"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e30, -9999.0])
def test_a_bad_pixel_reaches_only_its_own_outputs(target, algorithm, value):
    native.force_algorithm(algorithm)
    x, w = torch.randn(2, 20, 11, 13), unit_filter((24, 20, 3, 3))
    clean = conv(x, w, more=" activation=relu,0,0")
    x[1, 3, 5, 6] = value
    actual, expected = conv(x, w, more=" activation=relu,0,0"), reference_conv(x, w, None, 1, [1]).relu()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_near(actual, expected, 2e-3)
    assert_same(actual[0], clean[0])
    actual[1, :, 4:7, 5:8] = expected[1, :, 4:7, 5:8] = 0
    assert_near(actual, expected, 2e-3)


def test_a_weight_that_is_not_finite():
    x, w = torch.randn(9, 64), unit_filter((32, 64))
    w[3, 7], w[5, 1] = float("inf"), float("nan")
    torch.testing.assert_close(linear(x, w), F.linear(x, w), equal_nan=True)


@pytest.mark.parametrize(
    ("tokens", "keys", "depth", "causal"), [(50, 33, 7, False), (99, 345, 32, False), (401, 401, 24, True)]
)
def test_attention(target, tokens, keys, depth, causal):
    q, k, v = torch.randn(2, 2, tokens, depth) * 3, *torch.randn(2, 2, 2, keys, depth)
    q[..., 1] *= 1e3
    k[..., 1] *= 1e-3
    assert algorithms(lambda: attention(q, k, v, causal)) == ["int16 attention"]
    clean = attention(q, k, v, causal)
    assert 0 < error(clean, F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal)) < 1e-3
    q[0, 0, 3, 2], k[0, 1, 0, 0], v[1, 0, 0, 4] = float("nan"), float("nan"), float("inf")
    actual = attention(q, k, v, causal)
    assert_same(actual[1, 1], clean[1, 1])
    assert actual[0, 0].isnan().any(1).nonzero().tolist() == [[3]] and actual[0, 1].isnan().all()
    assert (~actual[1, 0].isfinite()).any(0).nonzero().tolist() == [[4]]


def test_a_huge_value_that_no_query_attends_to():
    q, (k, v) = torch.rand(1, 1, 64, 32), torch.randn(2, 1, 1, 80, 32)
    k[..., 9, :], v[..., 9, :] = -100, 1e5
    assert error(attention(q, k, v), F.scaled_dot_product_attention(q, k, v)) < 1e-3


def recurrent(layer):
    return Lambda(lambda self, x: self.layer(x)[0], layer=layer(64, 96, batch_first=True, bidirectional=True))


MODELS = {
    "convolutions": (lambda: Tiny(64), (3, 40, 40)),
    "transposed": (lambda: nn.ConvTranspose2d(64, 64, 4, 2, 1), (64, 9, 9)),
    "volume": (lambda: nn.Conv3d(64, 64, 3, padding=1), (64, 5, 6, 7)),
    "transformer": (lambda: nn.TransformerEncoderLayer(128, 2, 256, batch_first=True), (200, 128)),
    "lstm": (lambda: recurrent(nn.LSTM), (7, 64)),
    "gru": (lambda: recurrent(nn.GRU), (7, 64)),
}


@pytest.fixture
def gaining_target():
    native.force_target(next(name for name in ("avx512_vnni", "avx2", "emulated") if name in TARGETS))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("gaining_target")
def test_neither_threads_nor_the_rest_of_a_batch_change_a_bit(name):
    model, x = ready(MODELS[name][0]()), torch.randn(3, *MODELS[name][1])
    fast = optimize(model, (x,), precision="int16")
    assert any(each.startswith("int16") for each in algorithms(lambda: fast(x)))
    expected = fast(x)
    assert 1e-6 < error(expected, model(x)) < 1e-3
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        assert_same(fast(x), expected)
        assert_same(fast(x[:1]), expected[:1])
        assert_same(fast(torch.cat([x[:1], x[1:] * 1e4]))[0], expected[0])


def reloaded(save, load, value):
    save(value, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


@pytest.mark.usefixtures("gaining_target")
def test_every_form_keeps_the_choice():
    model, x = ready(Tiny(64)), torch.randn(1, 3, 32, 32)
    fast, plain = optimize(model, (x,), precision="int16"), optimize(model, (x,))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)
    in_place = optimize(copy.deepcopy(model), inplace=True, precision="int16")
    torch.compiler.reset()
    forms = [
        *(reloaded(torch.jit.save, torch.jit.load, form) for form in scripted(fast)),
        reloaded(torch.export.save, torch.export.load, torch.export.export(fast, (x,))).module(),
        pickle.loads(pickle.dumps(fast)),
        in_place,
        pickle.loads(pickle.dumps(in_place)),
        torch.compile(model, backend="torch_ext", options={"precision": "int16"}),
    ]
    for form in forms:
        assert_same(form(x), fast(x))
    assert not torch.equal(fast(x), plain(x))
    assert_same(optimize(in_place, inplace=True)(x), plain(x))
    assert any(row.algorithm.startswith("int16") for row in torch_ext.profile(fast, (x,)))
    for name in TARGETS:
        native.force_target(name)
        assert error(forms[0](x), model(x)) < 1e-3


@pytest.mark.usefixtures("gaining_target")
def test_packed_weights_take_half_the_memory():
    def packed(precision):
        fast = optimize(nn.Linear(512, 512).eval(), (x := torch.randn(64, 512),), precision=precision)
        torch_ext.clear_cache()
        fast(x)
        return native.packed_bytes()

    assert 0 < packed("int16") < 0.52 * packed("float32")  # steps and balances add a fiftieth


@pytest.mark.usefixtures("gaining_target")
def test_strict_mode_rounds_directly():
    x = torch.randn(2, 64, 20, 20)
    fast = optimize(nn.Conv2d(64, 64, 3).eval(), (x,), precision="int16")
    torch_ext.set_strict(True)
    assert "int16 direct" in algorithms(lambda: fast(x))
    assert_same(fast(x.contiguous(memory_format=torch.channels_last)), fast(x))


def test_another_precision_is_refused_with_the_choices():
    model, x = nn.Linear(4, 4).eval(), torch.randn(1, 4)
    for precision in ("int4", torch.bfloat16, None):
        for call in (
            lambda: optimize(model, (x,), precision=precision),  # noqa: B023
            lambda: optimize(model, inplace=True, precision=precision),  # noqa: B023
            lambda: torch.compile(model, backend="torch_ext", options={"precision": precision})(x),  # noqa: B023
        ):
            torch.compiler.reset()
            with pytest.raises((ValueError, RuntimeError), match="precision must be 'float32', 'int16' or 'int8'"):
                call()


@pytest.mark.pretrained
@pytest.mark.parametrize("name", pretrained.INT16_BOUNDS)
def test_pretrained_models_stay_within_their_bounds(name):
    model, x = pretrained.model(name), pretrained.samples(name)[1]
    assert error(optimize(model, (x,), precision="int16")(x), model(x)) < pretrained.INT16_BOUNDS[name]


def normalized(model, x):
    """With the statistics that training on such data would leave."""
    for module in model.modules():
        module.momentum = 1.0
    model.train()(x)
    return model.eval()


AFTER_AN_OFFSET = {
    "batch norm": lambda: (nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)), (4, 64, 24, 24)),
    "padded": lambda: (nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64)), (4, 64, 24, 24)),
    "pointwise": lambda: (nn.Sequential(nn.Conv2d(96, 96, 1), nn.BatchNorm2d(96), nn.ReLU()), (4, 96, 12, 12)),
    "linear": lambda: (nn.Sequential(nn.Linear(256, 128), nn.BatchNorm1d(128)), (64, 256)),
    "instance norm": lambda: (nn.Sequential(nn.Conv2d(64, 64, 3), nn.InstanceNorm2d(64)), (2, 64, 24, 24)),
    "volume": lambda: (nn.Sequential(nn.Conv3d(32, 32, 3), nn.BatchNorm3d(32)), (2, 32, 8, 8, 8)),
}


@pytest.mark.parametrize("name", AFTER_AN_OFFSET)
@pytest.mark.parametrize("offset", [3, 10, 30, 300, -3000])
@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.usefixtures("gaining_target")
def test_an_offset_that_a_norm_removes_leaves_no_more_error(name, offset, by_channel):
    model, sizes = AFTER_AN_OFFSET[name]()
    x = torch.randn(sizes) + offset * (torch.randn(sizes[1], *[1] * (len(sizes) - 2)) if by_channel else 1)
    exact = copy.deepcopy(normalized(model, x)).double()(x.double())
    assert error(optimize(model, (x,), precision="int16")(x), exact) < max(3e-3, 10 * error(model(x), exact))


@pytest.mark.parametrize("algorithm", ["direct", "winograd_4x4"])
def test_weights_that_sum_to_zero_cancel_an_offset(target, algorithm):
    native.force_algorithm(algorithm)
    x, w = torch.randn(1, 48, 12, 12) + 100, unit_filter((32, 48, 3, 3))
    w -= w.mean((1, 2, 3), keepdim=True)
    assert error(conv(x, w, padding=(0,) * 4), reference_conv(x, w)) < 1e-3


@pytest.mark.parametrize("first", [-0.3, 0, 2.3])
def test_an_offset_is_found_though_the_first_input_differs(target, first):
    native.force_algorithm("direct")
    x, w = torch.randn(1, 320, 6, 6) + 100, unit_filter((32, 320, 1, 1))
    x[:, 0] *= first
    w[:, 1:] -= w[:, 1:].mean(1, keepdim=True)
    assert error(conv(x, w, padding=(0,) * 4), reference_conv(x, w)) < 1e-4


def test_attention_bears_a_large_bias_of_the_keys(target):
    q, k, v = torch.randn(3, 1, 2, 200, 64)
    q[..., :4] += 30
    k[..., :4] += torch.tensor([300, -280, 310, -290])
    assert error(attention(q, k, v), F.scaled_dot_product_attention(q.double(), k.double(), v.double())) < 1e-3


@pytest.mark.parametrize("leftover", [30, 1e4, 1e30])
@pytest.mark.parametrize("channels", [slice(3, 4), slice(None)])
@pytest.mark.parametrize("hidden", [slice(150, None), slice(None, 190)])
def test_what_masked_slots_hold_adds_no_error(target, leftover, channels, hidden):
    native.force_algorithm("direct")
    q, k, v = torch.randn(3, 1, 1, 200, 64)
    mask = torch.ones(200, dtype=torch.bool)
    mask[hidden] = False
    expected = F.scaled_dot_product_attention(q, k, v, mask[None])[0]
    for spoilt in (v, k):
        spoilt[:, :, hidden, channels] *= leftover
        text = "attention inputs=0,1,2 mask=3 heads=1,1,1 factor=0.125 causal=0 spelt_out=0"
        assert error(step(text, [q, k, v, mask]), expected) < 1e-3
