"""Attention, norms, resizing, volumes and recurrent layers inside optimized models."""

import copy

import pytest
import torch
import torch.nn.functional as F
from networks import Lambda, assert_same_behaviour, operators_run, ready, stages_run
from support import as_saved, assert_near, assert_same, scripted, traced
from torch import nn

from torch_ext import functional, optimize, report
from torch_ext._library import native

ROWS, IMAGE, VOLUME, SIGNAL = (2, 9, 16), (2, 4, 9, 8), (1, 4, 5, 9, 8), (2, 4, 21)
OTHER = {ROWS: (1, 70, 16), IMAGE: (1, 4, 14, 21), VOLUME: (2, 4, 11, 6, 7), SIGNAL: (1, 4, 50)}


def heads(x, count=2):
    return x.view(x.size(0), x.size(1), count, -1).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).reshape(x.size(0), x.size(2), -1)


def attending(function):
    def forward(m, x):
        q, k, v = map(heads, m.qkv(x).chunk(3, -1))
        return m.out(joined(function(q, k, v, x)))

    return Lambda(forward, qkv=nn.Linear(16, 48), out=nn.Linear(16, 16))


def future(x):
    return torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)


def windows(q, k, v, x):
    scores = (q * 0.3) @ k.mT + x[:, None, None, :, 0]
    scores = (scores.view(1, -1, *scores.shape[1:]) + x[None, :, None, :, 1:2]).view(-1, 2, x.size(1), x.size(1))
    return scores.softmax(-1) @ v


def grouped(m, x):
    kv = heads(m.kv(x[:, :5]))
    return joined(F.scaled_dot_product_attention(heads(m.q(x), 4), kv, kv, enable_gqa=True))


def rms(m, x):
    x = m.a(x)
    return m.a.bias * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def gated(m, x):
    a, b = m.a(x).chunk(2, -1 if x.size(-1) == 16 else 1)
    return a.tanh() * b.sigmoid()


def skip(m, x):
    x = m.a(x)
    return m.b(torch.cat([x, F.interpolate(F.max_pool3d(x, 2), x.shape[2:], mode="trilinear")], 1))


def conv(dims=2, outputs=6, **options):
    return getattr(nn, f"Conv{dims}d")(4, outputs, 3, padding=1, **options)


def after(*layers):
    """A last layer keeps those before it inside the engine."""
    return Lambda(lambda m, x: m.body(x), body=nn.Sequential(*layers))


def linear():
    return nn.Linear(16, 16)


# Each with its input, and the operators of PyTorch's that may do work in it.
MODELS = {
    "attention": (ROWS, lambda: attending(lambda q, k, v, x: F.scaled_dot_product_attention(q, k, v, is_causal=True))),
    "masked attention": (
        ROWS,
        lambda: attending(lambda q, k, v, x: F.scaled_dot_product_attention(q, k, v, future(x))),
        "ones",
        "triu",
    ),
    "grouped queries": (ROWS, lambda: Lambda(grouped, q=linear(), kv=nn.Linear(16, 8))),
    "spelt out": (ROWS, lambda: attending(lambda q, k, v, x: (q @ k.transpose(-2, -1) / 3).softmax(-1) @ v)),
    "filled": (
        ROWS,
        lambda: attending(lambda q, k, v, x: (q @ k.mT).masked_fill(future(x), -torch.inf).softmax(-1) @ v),
        "ones",
        "triu",
    ),
    "an empty row": (
        ROWS,
        lambda: attending(lambda q, k, v, x: (q @ k.mT).masked_fill(~future(x), -torch.inf).softmax(-1) @ v),
        "ones",
        "triu",
        "bitwise_not",
    ),
    "windows": (ROWS, lambda: attending(windows), "add"),
    "one head": (
        ROWS,
        lambda: Lambda(lambda m, x: torch.bmm(F.softmax(m.a(x) @ m.b(x).mT, 2), x), a=linear(), b=linear()),
    ),
    "multihead": (ROWS, lambda: Lambda(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(16, 2, batch_first=True))),
    "encoder layer": (ROWS, lambda: after(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True))),
    "layer norm": (
        ROWS,
        lambda: Lambda(lambda m, x: m.norm(m.a(x).tanh() + x).relu(), a=linear(), norm=nn.LayerNorm(16)),
    ),
    "wide norm": ((2, 9, 16), lambda: Lambda(lambda m, x: F.layer_norm(m.a(x), x.shape[1:]), a=linear())),
    "channel norm": (IMAGE, lambda: Lambda(lambda m, x: m.b(m.a(x).permute(0, 2, 3, 1)), a=conv(), b=nn.LayerNorm(6))),
    "rms norm": (ROWS, lambda: after(linear(), nn.RMSNorm(16))),
    "spelt-out rms norm": (ROWS, lambda: Lambda(rms, a=linear())),
    "group norm": (IMAGE, lambda: after(conv(), nn.GroupNorm(2, 6), nn.SiLU())),
    "instance norm": (VOLUME, lambda: after(conv(3), nn.InstanceNorm3d(6, affine=True), nn.PReLU())),
    "norm of a signal": (SIGNAL, lambda: after(conv(1), nn.GroupNorm(6, 6), nn.ELU(0.7), nn.PReLU(6))),
    "softmax": (IMAGE, lambda: after(conv(), nn.Softmax(1), nn.Softmax(0), nn.Softmax(2), nn.Softmax(3))),
    "activations": (IMAGE, lambda: after(conv(outputs=4), nn.Mish(), conv(outputs=4), nn.PReLU(4), conv(), nn.Tanh())),
    "quick gelu": (ROWS, lambda: Lambda(lambda m, x: (y := m.a(x)) * torch.sigmoid(1.702 * y), a=linear())),
    "gated rows": (ROWS, lambda: Lambda(gated, a=linear())),
    "gated signal": (SIGNAL, lambda: Lambda(gated, a=conv(1))),
    "joined signals": (
        SIGNAL,
        lambda: Lambda(lambda m, x: m.b(torch.cat([m.a(x), x[:, :2]], 1)), a=conv(1, 2), b=conv(1)),
    ),
    "broadcast": (
        IMAGE,
        lambda: Lambda(lambda m, x: (m.a(x) - m.b(x)) / m.b(x).sigmoid(), a=conv(), b=conv(outputs=1)),
    ),
    "volume": (VOLUME, lambda: Lambda(lambda m, x: (m.b(m.a(x)) + x).relu(), a=conv(3, 4), b=nn.BatchNorm3d(4))),
    "pooled volume": (VOLUME, lambda: after(conv(3), nn.MaxPool3d(3, (1, 2, 2), 1), nn.AvgPool3d(2, ceil_mode=True))),
    "skip connection": (VOLUME, lambda: Lambda(skip, a=conv(3, 2), b=conv(3))),
    "transposed volume": (VOLUME, lambda: after(nn.ConvTranspose3d(4, 6, 3, 2, 1, 1), nn.BatchNorm3d(6), nn.PReLU(6))),
    "transposed groups": (
        IMAGE,
        lambda: after(nn.ConvTranspose2d(4, 6, 2, 3, groups=2, dilation=2), nn.BatchNorm2d(6)),
    ),
    "transposed signal": (SIGNAL, lambda: after(nn.ConvTranspose1d(4, 4, 4, 2, groups=4), nn.LeakyReLU())),
    "nearest": (IMAGE, lambda: after(conv(outputs=4), nn.Upsample(scale_factor=2), conv())),
    "bilinear": (IMAGE, lambda: after(conv(), nn.Upsample(scale_factor=1.3, mode="bilinear"))),
    "linear": (SIGNAL, lambda: after(conv(1, 4), nn.Upsample(33, mode="linear", align_corners=True), conv(1))),
    "pixel shuffle": (IMAGE, lambda: after(conv(outputs=36), nn.PixelShuffle(3), conv())),
    "borders": (
        IMAGE,
        lambda: after(conv(outputs=4, padding_mode="reflect"), conv(outputs=4, groups=4, padding_mode="replicate")),
    ),
    "border of a signal": (SIGNAL, lambda: after(nn.ReflectionPad1d((5, 1)), nn.Conv1d(4, 20, 7))),
    "border of a volume": (VOLUME, lambda: after(conv(3, padding_mode="replicate"))),
    "lstm": (ROWS, lambda: after(nn.LSTM(16, 12, 2, bidirectional=True)), "zeros", "cat"),
    "gru": (ROWS, lambda: after(nn.GRU(16, 12, bias=False, batch_first=True)), "zeros"),
}


def left_to_pytorch(fast):
    return {line.split()[2].rstrip(":") for line in fast.report.partition("Left to PyTorch:\n")[2].splitlines()}


@pytest.mark.parametrize("name", MODELS)
def test_layer_runs_on_our_kernels_at_any_size_and_on_any_threads(name):
    shape, make, *allowed = MODELS[name]
    model = make()
    for parameter in model.parameters():  # norms begin as the identity
        parameter.data += torch.randn_like(parameter) * 0.1
    fast = optimize(model, (torch.randn(shape),))
    assert fast.report.startswith("The model runs as one graph")
    assert left_to_pytorch(fast) <= set(allowed), fast.report
    saved, x = as_saved(fast), torch.randn(OTHER[shape])
    assert_same_behaviour(saved, model, x)
    expected = fast(x)
    torch.set_num_threads(3)
    assert_same(fast(x), expected)


@pytest.mark.parametrize("name", ["attention", "multihead", "encoder layer", "instance norm", "bilinear", "lstm"])
def test_layer_in_place_and_exported(name):
    shape, make, *_ = MODELS[name]
    model, x = make(), torch.randn(shape)
    with torch.no_grad():
        expected = model(x)
        assert_same_behaviour(torch.export.export(optimize(model, (x,)), (x,)).module(), model, x)
        assert_same_behaviour(optimize(model, inplace=True), lambda _: expected, x)
    assert stages_run(model, x)
    assert "fell back at run time: none" in report(model) and "stays in Python" not in report(model)


@pytest.mark.parametrize("norm_first", [False, True])
def test_masks_of_the_fused_encoder_layer_in_place(norm_first):
    plain = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    model, x = optimize(copy.deepcopy(plain), inplace=True), torch.randn(ROWS)
    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    for masks in ((future(x), None), (None, padding), (future(x), padding)):
        assert_same_behaviour(model, plain, x, *masks)
    assert report(model).startswith("100%")


def test_a_transformer_block_is_one_call_of_the_engine():
    x = torch.randn(ROWS)
    fast = optimize(MODELS["attention"][1](), (x,))
    assert all(operators_run(form, x).count("torch_ext::run_program") == 1 for form in (fast, *scripted(fast)))
    assert [algorithm == "attention" for _, algorithm in stages_run(fast, x)] == [False, True, False]


def test_a_response_norm_passes_over_its_image_twice():
    def forward(m, x):
        x = m.a(x)
        norms = x.norm(p=2, dim=(2, 3), keepdim=True)
        weight = m.a.bias.view(1, -1, 1, 1)
        return m.b(x + torch.addcmul(-weight, weight, x * (norms / norms.mean(1, keepdim=True))))

    model, x = Lambda(forward, a=nn.Conv2d(4, 24, 1), b=nn.Conv2d(24, 4, 1)), torch.randn(IMAGE)
    fast = optimize(model, (x,))
    assert_same_behaviour(fast, model, torch.randn(OTHER[IMAGE]))
    native.start_timing()
    fast(x)
    assert [stage.kind for stage in native.stop_timing() if list(stage.result) == [2, 24, 9, 8]] == [
        "conv",
        "elementwise",
    ]


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_activation_of_tokens_joins_the_layer_that_made_their_image(is_shared):
    def forward(m, x):
        tokens = m.a(x).flatten(2).transpose(1, 2)
        return m.b(F.gelu(tokens)) + (m.b(tokens) if is_shared else 0)

    model = Lambda(forward, a=nn.Conv2d(4, 8, 3), b=nn.Linear(8, 4))
    fast = optimize(model, (torch.randn(IMAGE),))
    assert ("a: fused_conv2d + gelu" in fast.report) != is_shared
    assert_same_behaviour(fast, model, torch.randn(OTHER[IMAGE]))


def test_a_group_norm_applies_the_activation_after_it():
    x, model = torch.randn(IMAGE), MODELS["group norm"][1]()
    fast = optimize(model, (x,))
    assert_same_behaviour(fast, model, x)
    assert "elementwise" not in [algorithm for _, algorithm in stages_run(fast, x)]


@pytest.mark.parametrize("columns", [1, 7, 40, 256, 1024, 1025])
def test_a_row_is_normalized_alike_whatever_rows_lie_beside_it(target, columns):
    x = torch.randn(7, columns)
    x[1] += 1e5
    x[2, 0] = torch.nan
    whole = functional.layer_norm(x, [columns])
    assert_near(whole, F.layer_norm(x.double(), [columns]))
    assert_same(torch.cat([functional.layer_norm(row[None], [columns]) for row in x]), whole)


def test_tokens_that_are_laid_out_as_an_image_are_resized_in_the_engine():
    def forward(m, x):
        image = m.a(x).transpose(1, 2).reshape(x.size(0), -1, 3, 3)
        return m.b(F.interpolate(image, (7, 8), mode="bilinear"))

    model, x = Lambda(forward, a=nn.Linear(16, 20), b=nn.Conv2d(20, 4, 3)), torch.randn(ROWS)
    fast = optimize(model, (x,))
    assert_same_behaviour(fast, model, x)
    assert "torch_ext::interpolate" not in operators_run(fast, x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_norms_hold_where_the_mean_dwarfs_the_deviation(layout):
    x = (torch.randn(2, 8, 40, 50) + 1e6).contiguous(memory_format=layout)
    assert_near(functional.group_norm(x, 2), F.group_norm(x.double().contiguous(), 2))
    assert_near(functional.layer_norm(x, [50]), F.layer_norm(x.double(), [50]))


@pytest.mark.parametrize("function", [torch.tanh, F.mish, F.elu])
def test_smooth_activations_hold_from_tiny_to_huge(function):
    model = Lambda(lambda m, x: function(m.a(x)), a=nn.Linear(1, 1, bias=False))
    nn.init.ones_(model.a.weight)
    x = torch.cat([torch.logspace(-20, 3, 400), -torch.logspace(-20, 3, 400), torch.tensor([0, torch.inf, torch.nan])])[
        :, None
    ]
    torch.testing.assert_close(optimize(model, (x,))(x), function(x), rtol=3e-6, atol=1e-24, equal_nan=True)


@pytest.mark.parametrize(("channels", "factor"), [(3, 4), (20, 2), (48, 3)])
@pytest.mark.parametrize("algorithm", ["direct", "winograd_4x4"])
def test_a_convolution_stores_its_pixels_shuffled(target, algorithm, channels, factor):
    native.force_algorithm(algorithm)
    outputs, x = channels * factor**2, torch.randn(2, 8, 9, 11)
    model = nn.Sequential(nn.Conv2d(8, outputs, 3, padding=1), nn.PReLU(outputs), nn.PixelShuffle(factor)).eval()
    nn.init.uniform_(model[1].weight)
    fast = optimize(model, (x,))
    assert stages_run(fast, x)[0] == ("0 + 2", algorithm)
    x[1, 2, 4, 5] = 1e9
    assert_same_behaviour(fast, model, x)
    assert_near(fast(x)[0], model(x)[0].detach())


@pytest.mark.parametrize(
    ("upsample", "options", "is_folded"),
    [
        ({"scale_factor": 2}, {"kernel_size": 3, "padding": 1}, True),
        ({"scale_factor": 2, "mode": "nearest-exact"}, {"kernel_size": (5, 2), "padding": (1, 0)}, True),
        ({"scale_factor": 2}, {"kernel_size": 3, "padding": 3}, False),
        ({"scale_factor": 2}, {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}, False),
        ({"scale_factor": 2}, {"kernel_size": 3, "dilation": 2}, False),
        ({"scale_factor": 2}, {"kernel_size": 3, "groups": 2}, False),
        ({"scale_factor": 3}, {"kernel_size": 3}, False),
        ({"scale_factor": 2, "mode": "bilinear"}, {"kernel_size": 3}, False),
    ],
)
def test_nearest_upsampling_joins_the_convolution_after_it(upsample, options, is_folded):
    layers = (
        nn.Conv2d(3, 20, 1),
        nn.Upsample(**upsample),
        nn.Conv2d(20, 24, **options),
        nn.BatchNorm2d(24),
        nn.PReLU(24),
    )
    model, x = ready(nn.Sequential(*layers)), torch.randn(1, 3, 12, 14)
    fast = optimize(model, (x,))
    for each in (x, torch.randn(3, 3, 3, 7)):
        assert_same_behaviour(fast, model, each)
    assert ({"nearest", "linear"}.isdisjoint(algorithm for _, algorithm in stages_run(fast, x))) == is_folded


class Pyramid(nn.Module):
    """Joins maps of several sizes. `shrinks` gives each one's size as a fraction of the input's."""

    def __init__(self, shrinks, mode, last):
        super().__init__()
        self.shrinks, self.mode, self.last = shrinks, mode, last
        self.levels = nn.ModuleList(nn.Conv2d(3, 8 + index, 1, stride=each) for index, each in enumerate(shrinks))
        self.join = nn.Conv2d(sum(each.out_channels for each in self.levels), 7, 1)

    def forward(self, x):
        maps = [level(x).relu() for level in self.levels]
        pairs = zip(maps, self.shrinks, strict=True)
        maps = [F.interpolate(each, x.shape[2:], mode=self.mode) if shrink > 1 else each for each, shrink in pairs]
        return self.last(self.join(torch.cat(maps, 1)))


@pytest.mark.parametrize(
    ("shrinks", "mode", "last"),
    [
        ((2, 1), "nearest", nn.SiLU()),
        ((1, 4, 1, 2), "bilinear", nn.Sequential(nn.BatchNorm2d(7), nn.ReLU())),
        ((2, 3), "bilinear", nn.PReLU(7)),
        ((2,), "nearest-exact", nn.Identity()),
    ],
)
def test_a_pointwise_convolution_runs_before_the_upsampling_that_it_reads(shrinks, mode, last):
    model, x = ready(Pyramid(shrinks, mode, last)), torch.randn(1, 3, 12, 24)
    fast, restored = optimize(model, (x,)), optimize(ready(Pyramid(shrinks, mode, copy.deepcopy(last))), (x,))
    restored.load_state_dict(fast.state_dict())
    for each in (x, torch.randn(3, 3, 7, 5), x.index_fill(3, torch.tensor(0), torch.nan)):
        assert_same_behaviour(fast, model, each)
        assert_same(restored(each), fast(each))
    native.start_timing()
    fast(x)
    widths = {stage.result[3] for stage in native.stop_timing() if stage.kind == "conv" and stage.result[1] == 7}
    assert widths == {24 // each for each in shrinks}


@pytest.mark.parametrize(("channels", "groups"), [(2, 2), (3, 1), (8, 2), (24, 3)])
def test_group_norm_of_few_channels_on_any_threads(target, channels, groups):
    for size in [(32, 48), (6, 5), (7, 3)]:
        x = (torch.randn(2, channels, *size) + 30).contiguous(memory_format=torch.channels_last)
        weight, bias, results = torch.randn(channels), torch.randn(channels), []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(functional.group_norm(x, groups, weight, bias))
        assert_same(*results)
        assert_near(results[0], F.group_norm(x.double(), groups, weight.double(), bias.double()))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_recurrent_layer_whose_weights_outgrow_the_cache(bidirectional):
    model, x = nn.LSTM(8, 400, bidirectional=bidirectional).eval(), torch.randn(5, 2, 8)
    fast, results = optimize(model, (x,)), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        results.append(fast(x)[0])
        assert_same(results[-1], results[0])
    assert_near(results[0], model(x)[0])
    assert "torch_ext::recurrence" in operators_run(fast, x)


@torch.no_grad()
def test_query_key_and_value_are_one_product_that_follows_each_weight(target):
    def forward(m, x):
        q, k, v = heads(m.q(x), 4), heads(m.k(x)), heads(m.v(x))
        return joined(F.scaled_dot_product_attention(q, k, v, enable_gqa=True))

    model = Lambda(forward, q=nn.Linear(16, 40), k=nn.Linear(16, 20, bias=False), v=nn.Linear(16, 14))
    fast = optimize(model, (x := torch.randn(ROWS),))
    assert [name for name, _ in stages_run(fast, x)][:1] == ["q + k + v"]
    for name in "qkv":
        getattr(model, name).weight[3] += 1
        getattr(fast, f"{name}_weight")[3] += 1
        assert_same_behaviour(fast, model, x)


def shifted_windows(m, x):
    x = m.a(x).permute(0, 2, 3, 1)
    batch, height, width, channels = x.shape
    y = F.pad(x, (0, 0, 0, -width % 4, 0, -height % 4)).roll((-1, 2), (1, 2))
    rows, columns = y.size(1) // 4, y.size(2) // 4
    y = m.b(y.view(batch, rows, 4, columns, 4, channels).transpose(2, 3).reshape(-1, 16, channels)).softmax(1)
    y = y.view(batch, rows, columns, 4, 4, -1).permute(0, 1, 3, 2, 4, 5).reshape(batch, 4 * rows, 4 * columns, -1)
    return x + y.roll((1, -2), (1, 2))[:, :height, :width]


def test_cutting_windows_and_joining_them_are_one_copy_each():
    model, x = Lambda(shifted_windows, a=nn.Conv2d(4, 24, 1), b=nn.Linear(24, 24)), torch.randn(2, 4, 9, 11)
    fast = optimize(model, (x,))
    assert [algorithm for _, algorithm in stages_run(fast, x)].count("gather") == 2
    for form in (fast, *scripted(fast), optimize(copy.deepcopy(model), inplace=True)):
        for other in (x, torch.randn(1, 4, 14, 21), torch.randn(3, 4, 10, 13)):
            assert_same_behaviour(form, model, other)


def with_a_grid(m, x):
    mask = x.new_zeros(x.shape[2:])
    mask[1:, :-2] = 1
    grid = F.interpolate(m.b.weight[None, :, :, 0], x.shape[2:], mode="bicubic") * mask
    return m.a(x) * grid, mask


@torch.no_grad()
def test_what_depends_only_on_sizes_is_kept_until_they_or_a_weight_change():
    model, x = Lambda(with_a_grid, a=nn.Conv2d(4, 6, 1), b=nn.Conv2d(5, 6, 3)), torch.randn(IMAGE)
    fast = optimize(model, (x,))
    for each in (x, x, torch.randn(OTHER[IMAGE]), x):
        assert_same_behaviour(fast, model, each)
        for output in fast(each):
            output.fill_(torch.nan)
        assert "aten::upsample_bicubic2d" not in operators_run(fast, each)
    model.b.weight.neg_()
    fast.load_state_dict(optimize(model, (x,)).state_dict())
    for form in (fast, copy.deepcopy(fast), *traced(fast, x), torch.export.export(fast, (x,)).module()):
        assert_same_behaviour(form, model, x)
