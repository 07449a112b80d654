"""What calibration keeps, the bound on the error, and models that were trained for int8."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from networks import Lambda, Tiny, ready, stages_run
from support import TARGETS, as_saved, assert_same
from torch import nn
from torch.ao import quantization as ao

import torch_ext
from benchmarks import pretrained
from torch_ext._library import native

pytestmark = pytest.mark.usefixtures("no_grad")


def quantize(*args, **kwargs):
    return torch_ext.quantize(*args, **{"progress": False, **kwargs})


def batches(count=8, sizes=(4, 3, 32, 32)):
    return [torch.randn(sizes) for _ in range(count)]


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def int8_layers(small):
    return torch_ext.report(small).count(": quantized_")


def two_layers():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1)).eval()


@pytest.mark.filterwarnings("ignore:quantize")
@pytest.mark.parametrize(("noise", "every", "kept_in_int8"), [(0.02, 10, True), (0.02, 40, True), (1e-4, 10, False)])
def test_a_rare_signal_is_kept(noise, every, kept_in_int8):
    model, images = two_layers(), noise * torch.randn(40, 1, 3, 40, 40)
    images[::every, ..., 8:10, 8:10] += 1
    small = quantize(model, list(images))
    assert error(small(images[0]) - small(images[1]), model(images[0]) - model(images[1])) < 0.5
    assert (small(images[0]) - small(images[1])).max() > 0.9 * (model(images[0]) - model(images[1])).max()
    assert ("\n    0: quantized" in small.report) == kept_in_int8


def test_minmax_clips_nothing():
    model, data = nn.Conv2d(3, 4, 1).eval(), batches()
    data[2][0, 1, 3, 3], data[5][1, 0, 0, 0] = 9, -7
    ends = {}
    for calibration in ("auto", "minmax"):
        scale, zero_point = quantize(model, data, calibration=calibration).layer_output_qparams
        ends[calibration] = -zero_point * scale, (255 - zero_point) * scale
    assert -7.1 < ends["minmax"][0] <= -7 and 9 <= ends["minmax"][1] < 9.1
    assert ends["auto"][1] < 8.5


@pytest.mark.parametrize("channel", range(3))
def test_calibration_sees_each_channel_of_a_large_batch(channel):
    model, x = nn.Conv2d(3, 8, 1).eval(), torch.randn(3, 3, 300, 320).contiguous(memory_format=torch.channels_last)
    x[:, channel] += 100
    assert error(quantize(model, [x])(x), model(x)) < 0.02


def test_an_outlier_channel_moves_into_the_weights():
    model, x = nn.Linear(96, 64).eval(), torch.randn(4, 50, 96)
    x[..., 3] += 300
    x[..., 7] *= 30
    model.weight[:, [3, 7]] /= 100
    small = quantize(model, [x])
    assert int8_layers(small) == 1 and error(small(x), model(x)) < 0.02


def test_batches_of_mixed_sizes():
    model = ready(Tiny())
    data = [torch.randn(count, 3, size, size + 3) for count, size in [(1, 32), (4, 57), (2, 9), (3, 80)]]
    for inplace in (False, True):
        small = quantize(copy.deepcopy(model), data, inplace=inplace)
        assert int8_layers(small) or inplace
        assert all(0 < error(small(x), model(x)) < 0.03 for x in data)


def refined_boxes(m, x):
    grid = torch.arange(x.size(2), dtype=x.dtype)[:, None].expand(x.size(0), 2, -1, x.size(3))
    features = m.a(x).relu()
    first = m.b(features) + grid
    return features, first + m.d(m.c(torch.cat([features, first / 500], 1)).relu())


def test_what_leaves_as_floats_is_never_bytes():
    layers = {"a": nn.Conv2d(3, 8, 1), "b": nn.Conv2d(8, 2, 1), "c": nn.Conv2d(10, 8, 1), "d": nn.Conv2d(8, 2, 1)}
    model, x = Lambda(refined_boxes, **layers), torch.randn(1, 3, 700, 8)
    small = quantize(model, [x[:, :, :500]])
    features, boxes = small(x)
    assert int8_layers(small) == 4 and len(features.unique()) > 1000
    assert (boxes - model(x)[1]).abs().max() < 0.2


def test_a_wide_average_has_its_own_scale():
    model = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), nn.AvgPool2d(24), nn.Conv2d(8, 8, 1, bias=False)).eval()
    data = batches(sizes=(2, 3, 96, 96))
    assert error(quantize(model, data)(data[0]), model(data[0])) < 0.03


def with_a_weak_spot():
    """The second output of `spoilt` is all that counts, and the first one takes its range."""
    model = nn.Sequential(*(nn.Conv2d(3 if index == 0 else 16, 16, 3, padding=1) for index in range(5))).eval()
    model[2].weight[0] *= 30
    model[3].weight[:, 0] = 0
    return Lambda(lambda m, x: (y := m.net(x), y.mean((2, 3))), net=model)


@pytest.mark.parametrize("inplace", [False, True])
def test_max_error_moves_the_layers_that_hurt(inplace):
    model, data, x = with_a_weak_spot(), batches(), torch.randn(4, 3, 32, 32)
    assert error(quantize(model, data, max_error=10)(x)[0], model(x)[0]) > 0.04
    counts = []
    for bound in (0.03, 2e-3, 1e-5):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            small = quantize(copy.deepcopy(model), iter(data), max_error=bound, inplace=inplace)
        assert all(error(*pair) <= bound for pair in zip(small(x), model(x), strict=True))
        counts.append(int8_layers(small))
        assert any("no layer runs in int8" in str(each.message) for each in caught) == (counts[-1] == 0)
        moved = torch_ext.report(small).partition("on 8 held-out samples")[2]
        assert "net.3" in moved and ("Moved to float32" in moved) == (bound == 1e-5)
    assert counts[0] >= 3 and counts[2] == 0


def test_max_error_says_what_it_could_not_do():
    model = ready(Tiny())
    with pytest.warns(UserWarning, match="too little data to hold out"):
        assert "too little data" in quantize(model, batches(1), max_error=0.05).report
    with pytest.warns(UserWarning) as caught:
        small = quantize(model, batches(2), max_error=1e-12)
    assert any("cannot be met" in str(each.message) for each in caught) and "cannot be met" in small.report
    for options in ({"max_error": 0}, {"max_error": "2%"}, {"max_error": float("nan")}, {"calibration": "entropy"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            quantize(model, batches(1), **options)


@pytest.mark.filterwarnings("ignore:quantize")
def test_a_state_dict_decides_the_precisions():
    model, x = with_a_weak_spot(), torch.randn(1, 3, 20, 20)
    mixes = [quantize(model, batches(), max_error=bound) for bound in (None, 0.03, 2e-3, 1e-5)]
    fresh = quantize(with_a_weak_spot(), batches(1))
    for mix in (*mixes, *mixes[::-1]):
        fresh.load_state_dict(mix.state_dict())
        assert_same(fresh(x), mix(x))
        assert_same(as_saved(fresh)(x), mix(x))
    for mix in mixes:  # as safetensors gives it back: sorted, and without metadata
        fresh.load_state_dict(dict(sorted(mix.state_dict().items())))
        assert_same(fresh(x), mix(x))
    (fresh := pickle.loads(pickle.dumps(fresh))).load_state_dict(mixes[1].state_dict())
    assert_same(fresh(x), mixes[1](x))


def test_in_place():
    model, data = ready(Tiny()), batches()
    plain, keys = copy.deepcopy(model), list(model.state_dict())
    with pytest.raises(ValueError, match="holds a NaN"):
        quantize(model, [data[0], data[1] * torch.nan], inplace=True)
    assert_same(model(data[0]), plain(data[0]))
    assert quantize(model, data, inplace=True, keep_float=["head"]) is model and list(model.state_dict()) == keys
    copied = quantize(plain, data, keep_float=["head"])
    for x in (data[0], torch.randn(1, 3, 50, 41)):
        assert error(model(x), copied(x)) < 1e-5 < error(model(x), plain(x))
    assert "project: quantized_conv2d" in torch_ext.report(model) and "head: fused" in torch_ext.report(model)
    assert_same(pickle.loads(pickle.dumps(model))(x), model(x))
    assert error(model.stem(x), plain.stem(x)) < 0.03
    for each in (model, plain):
        each.mix.weight.mul_(0.5)
    assert error(model(x), plain(x)) < 0.03
    assert_same(torch_ext.restore(model)(x), plain(x))


def test_nothing_to_quantize_warns():
    with pytest.warns(UserWarning, match="no layer runs in int8"):
        quantize(nn.Sequential(nn.MaxPool2d(2), nn.Tanh()).eval(), batches(1))


def test_a_byte_image_gets_a_message_that_says_so():
    model, image = two_layers(), torch.randint(0, 256, (1, 3, 9, 9), dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"uint8.*x.float\(\) / 255"):
        quantize(model, [image])
    with pytest.raises(RuntimeError, match=r"uint8.*x.float\(\) / 255"):
        quantize(model, batches(1))(image)


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_partly_quantized_file_is_smaller(in_parts):
    def size(module):
        torch.save(module, file := io.BytesIO())
        return file.tell()

    model = nn.Sequential(nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 3), nn.Conv2d(128, 128, 3)).eval()
    if in_parts:
        model.register_forward_pre_hook(no_change)
    small = quantize(model, batches(1), keep_float=["2"])
    assert size(small) < 0.85 * size(torch_ext.optimize(model, batches(1)))
    assert in_parts or size(small) < 0.7 * size(model)


def no_change(module, args):
    return args


def shuffled(m, x):
    kept, other = m.a(x).relu().chunk(2, 1)
    y = torch.cat([kept, m.b(other).relu()], 1)
    return m.c(y.view(y.size(0), 2, -1, *y.shape[2:]).transpose(1, 2).reshape(y.shape))


def decoder(mode):
    def forward(m, x):
        skip = m.a(x).relu()
        y = F.interpolate(m.b(F.max_pool2d(skip, 2)).relu(), scale_factor=2, mode=mode)
        return m.c(torch.cat([skip, y], 1))

    return Lambda(forward, a=nn.Conv2d(3, 16, 3, padding=1), b=nn.Conv2d(16, 16, 1), c=nn.Conv2d(32, 4, 1))


def inverted_residual(activation):
    expand, depthwise = nn.Conv2d(3, 48, 1), nn.Conv2d(48, 48, 3, padding=1, groups=48)
    return nn.Sequential(expand, activation(), depthwise, activation(), nn.Conv2d(48, 16, 1))


IMAGE, VOLUME = (2, 3, 32, 30), (1, 3, 6, 7, 8)
# Each with the algorithms that must run, and the most stages that it may take.
STRUCTURES = {
    "bottleneck": (lambda: inverted_residual(nn.SiLU), IMAGE, {"bottleneck", "pair"}, 4),
    "gelu": (lambda: inverted_residual(nn.GELU), IMAGE, {"bottleneck", "pair"}, 4),
    "gate": (
        lambda: Lambda(
            lambda m, x: m.c((y := m.a(x)) * m.b(y.mean((2, 3), keepdim=True)).sigmoid()),
            **{"a": nn.Conv2d(3, 32, 1), "b": nn.Conv2d(32, 32, 1), "c": nn.Conv2d(32, 32, 1)},
        ),
        IMAGE,
        {"staged"},
        7,
    ),
    "shuffle": (
        lambda: Lambda(shuffled, a=nn.Conv2d(3, 32, 1), b=nn.Conv2d(16, 16, 1), c=nn.Conv2d(32, 16, 1)),
        IMAGE,
        {"interleave"},
        8,
    ),
    "nearest": (lambda: decoder("nearest"), IMAGE, {"nearest"}, 8),
    "bilinear": (lambda: decoder("bilinear"), IMAGE, {"linear"}, 8),
    "transposed": (
        lambda: nn.Sequential(nn.ConvTranspose2d(3, 20, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(20, 5, 3, 2, 1, 1)),
        IMAGE,
        {"direct", "planar"},
        4,
    ),
    "volume": (
        lambda: nn.Sequential(
            *(nn.Conv3d(3, 16, 3, padding=1), nn.BatchNorm3d(16), nn.ReLU()),
            *(nn.ConvTranspose3d(16, 16, 2, 3), nn.BatchNorm3d(16), nn.Conv3d(16, 4, 1)),
        ),
        VOLUME,
        {"direct", "planar"},
        6,
    ),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_bytes_run_through(name):
    build, sizes, algorithms, most_stages = STRUCTURES[name]
    model, data = ready(build()), batches(2, sizes)
    small, expected = quantize(model, data), model(data[0])
    assert "Left to PyTorch" not in small.report or name == "shuffle"
    assert "dequantize" not in small.report and "fused_conv" not in small.report
    ran = [algorithm for _, algorithm in stages_run(small, data[0])]
    assert algorithms & set(ran) and len(ran) <= most_stages
    actual = small(data[0])
    assert error(actual, expected) < 0.04
    for target in TARGETS:
        native.force_target(target)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_same(small(data[0]), actual)
    assert_same(as_saved(small)(data[0]), actual)


class Trainable(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant, self.add = ao.QuantStub(), ao.DeQuantStub(), torch.ao.nn.quantized.FloatFunctional()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.branch, self.head = nn.Conv2d(16, 16, 3, padding=1), nn.Linear(16, 6)
        nn.init.uniform_(self.stem[1].weight, -1, 1)

    def forward(self, x):
        x = F.max_pool2d(self.stem(self.quant(x)), 2)
        return self.dequant(self.head(self.add.add_relu(self.branch(x), x).permute(0, 2, 3, 1)))


def trained(model):
    for x in batches(3):
        model(x)
    return model


def by_modules(backend):
    model = ao.fuse_modules_qat(Trainable(), [["stem.0", "stem.1", "stem.2"]])
    model.qconfig = ao.get_default_qat_qconfig(backend)
    return trained(ao.prepare_qat(model)).apply(ao.disable_observer).eval()


def by_fx():
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    model = prepare_qat_fx(Trainable(), ao.get_default_qat_qconfig_mapping("x86"), batches(1))
    return trained(model).apply(ao.disable_observer).eval()


def by_pt2e(convert):
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    with torch.enable_grad():
        # In torch 2.9, the quantizer finds its layers only in a strict export.
        exported = torch.export.export(Trainable(), tuple(batches(1)), strict=True).module()
        model = trained(quantize_pt2e.prepare_qat_pt2e(exported, quantizer)).apply(pt2e.disable_observer)
    return pt2e.move_exported_model_to_eval(quantize_pt2e.convert_pt2e(model) if convert else model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "train",
    [
        pytest.param(lambda: by_modules("x86"), id="seven bits"),
        pytest.param(lambda: by_modules("qnnpack"), id="one weight scale"),
        pytest.param(by_fx, id="fx"),
        pytest.param(lambda: by_pt2e(False), id="pt2e"),
        pytest.param(lambda: by_pt2e(True), id="converted pt2e", marks=pytest.mark.slow),
    ],
)
def test_a_trained_model_keeps_its_own_scales(train):
    model, x = train(), 1.5 * torch.randn(4, 3, 32, 32)
    small = quantize(model, [x / 100])  # ranges from this would clip nearly everything
    assert int8_layers(small) == 3
    actual, expected = small(x), model(x)
    assert error(actual, expected) < 2e-3 and ((actual - expected).abs() < 1e-5).float().mean() > 0.97
    fresh = quantize(train(), [x])
    fresh.load_state_dict(small.state_dict())
    assert_same(fresh(x), actual)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["minilm", "dinov2_small"])
def test_the_features_of_a_transformer_keep_their_direction(name):
    model, (calibration, test) = pretrained.model(name), pretrained.samples(name)
    small = quantize(model, calibration.split(4))
    assert int8_layers(small) >= 12
    for pooled in (lambda tokens: tokens.mean(1), lambda tokens: tokens[:, 0]):
        assert F.cosine_similarity(pooled(small(test)), pooled(model(test))).min() >= 0.995


@pytest.mark.pretrained
def test_a_sentiment_classifier_keeps_its_answers():
    import transformers

    pipe = transformers.pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    sentences = pretrained.sentences()
    expected = pipe(sentences[32:], batch_size=16)
    data = [
        pipe.tokenizer(sentences[first : first + 8], padding=True, return_tensors="pt") for first in range(0, 32, 8)
    ]
    quantize(pipe.model, data, inplace=True)
    same = [a["label"] == e["label"] for a, e in zip(pipe(sentences[32:], batch_size=16), expected, strict=True)]
    assert sum(same) >= 0.99 * len(same) and int8_layers(pipe.model) >= 6


@pytest.mark.pretrained
def test_a_bound_holds_on_other_photographs():
    model, (calibration, test) = pretrained.model("microsoft/resnet-50"), pretrained.samples("microsoft/resnet-50")
    small = quantize(model, calibration.split(4), max_error=0.03)
    assert error(small(test), model(test)) < 0.04 and int8_layers(small) >= 20
