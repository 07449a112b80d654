import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from networks import Lambda, Tiny, operators_run, ready, stages_run
from support import HAS_TORCHSCRIPT, TARGETS, assert_same
from torch import nn

from benchmarks import models, pretrained
from torch_ext import optimize, quantize
from torch_ext._library import native


def batches(count=4):
    return [torch.randn(4, 3, 32, 32) for _ in range(count)]


@torch.no_grad()
def error(small, model, *inputs):
    expected = model(*inputs)
    return float((small(*inputs) - expected).norm() / expected.norm())


def test_activations_stay_bytes_between_layers_at_any_size(capsys):
    model = ready(Tiny())
    small = quantize(model, batches())
    assert "batch 4 of 4" in capsys.readouterr().err
    assert "dequantize" not in small.report and "fused_conv2d" not in small.report
    assert small.report.count("+ quantize") == 3  # the image, and what each global average gives
    assert error(small, model, torch.randn(3, 3, 41, 50)) < 0.02


def test_every_target_gives_the_same_bits():
    small, x = quantize(ready(Tiny(40)), batches()), torch.randn(2, 3, 47, 52)
    expected = small(x)
    for target in TARGETS:
        native.force_target(target)
        assert_same(small(x), expected)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x, y=None):
        return self.conv(x if y is None else x + y)


def test_each_form_of_batch():
    model, images = TwoInputs().eval(), torch.randn(8, 3, 12, 12)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, torch.arange(8)), batch_size=3)
    for data in (loader, iter(images.split(2)), [(images,)], [{"x": images, "labels": torch.arange(8)}]):
        assert error(quantize(model, data), model, images) < 0.02
    assert error(quantize(model, [(images, images.flip(0))]), model, images, images.flip(0)) < 0.02


def test_batches_are_not_held_on_to():
    alive = []

    def stream():
        for _ in range(12):
            assert sum(reference() is not None for reference in alive) <= 3
            batch = torch.randn(2, 3, 16, 16)
            alive.append(weakref.ref(batch))
            yield batch

    quantize(ready(Tiny()), stream())
    assert len(alive) == 12


@pytest.mark.parametrize("outlier", ["pixel", "image"])
def test_an_outlier_does_not_ruin_the_range(outlier):
    model, data = ready(Tiny()), batches()
    if outlier == "pixel":
        data[1][0, 0, 5, 5] = 1e5
    else:
        data[0][2] *= 1000
    assert error(quantize(model, data), model, torch.randn(4, 3, 32, 32)) < 0.03


def test_named_layers_stay_float_and_each_other_has_its_error():
    model = ready(Tiny())
    small = quantize(model, batches(), keep_float=["stem", "head"])
    assert "stem.0: fused_conv2d" in small.report and "head: fused_linear" in small.report
    assert "project: quantized_conv2d + add, error " in small.report
    assert sum(name.startswith("torch_ext::int8_conv") for name in operators_run(small, batches()[0])) == 4
    with pytest.raises(ValueError, match="keep_float names"):
        quantize(model, batches(), keep_float=["steam"])


def test_what_has_no_int8_form_stays_float():
    layers = {"a": nn.Conv2d(3, 8, 3), "norm": nn.GroupNorm(2, 8), "b": nn.Linear(8, 8), "c": nn.Linear(8, 8)}
    model = Lambda(
        lambda self, x: (lambda y: self.c(self.b(y).relu()) + y)(self.norm(self.a(x)).flatten(2).mT), **layers
    )
    small = quantize(model, batches())
    assert "group_norm" in small.report and "quantized_linear" in small.report
    assert error(small, model, torch.randn(2, 3, 20, 27)) < 0.03


def test_a_model_that_is_captured_in_parts():
    model = Lambda(lambda self, x: self.net(x) if x.std() > 0 else x, net=Tiny())
    small = quantize(model, batches())
    assert "net.project: quantized_conv2d" in small.report
    assert 0 < error(small, model, batches()[0]) < 0.02


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: F.max_pool2d(F.pad(y, (0, 1, 0, 1), value=-torch.inf), 2, 1),
        lambda y: y.masked_fill(y < -1, -torch.inf).relu(),
        lambda y: F.max_pool2d(torch.cat([y[:, :4], F.pad(y[:, 4:, 1:], (0, 0, 1, 0), value=-torch.inf)], 1), 2),
    ],
    ids=["padded", "masked", "joined"],
)
def test_an_infinity_that_reaches_no_layer_is_no_error(hide):
    model = Lambda(lambda m, x: m.b(hide(m.a(x))), a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 8, 3))
    small = quantize(model, batches())
    assert "b: quantized_conv2d" in small.report
    assert error(small, model, batches()[0]) < 0.03


def test_bad_or_constant_data():
    model = ready(Tiny())
    with pytest.raises(ValueError, match="batches is empty"):
        quantize(model, [])
    for value, message in [("nan", "batch 1 holds a NaN"), ("inf", "batch 1 gives a NaN or an infinity")]:
        with pytest.raises(ValueError, match=message):
            quantize(model, [batches()[0], torch.full((1, 3, 32, 32), float(value))])
    for value in (0.0, 3.0):
        x = torch.full((1, 3, 32, 32), value)
        assert error(quantize(model, [x]), model, x) < 0.03


def test_the_file_is_a_quarter_of_the_float_one():
    def size(module):
        file = io.BytesIO()
        if HAS_TORCHSCRIPT:
            torch.jit.save(torch.jit.script(module), file)
        else:
            torch.save(module, file)
        return file.tell()

    model, x = models.build("resnet18", 64), torch.randn(2, 3, 64, 64)
    assert size(quantize(model, [x])) < 0.26 * size(optimize(model, (x,)))


@pytest.mark.pretrained
@pytest.mark.parametrize("name", pretrained.CLASSIFIERS)
def test_pretrained_models_are_as_accurate_as_in_onnx_runtime(name):
    from benchmarks import accuracy  # no quick test needs ONNX Runtime, which lags behind new Pythons

    results = accuracy.compare(name)
    assert results["torch_ext"].error <= results["ONNX Runtime"].error
    assert results["torch_ext"].agreement >= results["ONNX Runtime"].agreement


def test_a_group_norm_quantizes_its_own_result():
    layers = [nn.Conv2d(3, 72, 3), nn.GroupNorm(4, 72), nn.SiLU(), nn.Conv2d(72, 64, 3)]
    model, x = nn.Sequential(*layers).eval(), torch.randn(3, 3, 21, 23)
    small = quantize(model, [x], progress=False)
    result, stages = small(x), [algorithm for _, algorithm in stages_run(small, x)]
    assert stages[stages.index("norm") + 1].startswith(("direct", "winograd"))
    assert 1e-3 < error(small, model, x) < 0.03
    torch.set_num_threads(1)
    assert_same(small(x), result)


@pytest.mark.parametrize("channels", [5, 40])
def test_floats_are_quantized_before_they_are_upsampled(channels):
    model, x = nn.Sequential(nn.Upsample(scale_factor=3), nn.Conv2d(channels, 64, 3)), torch.randn(2, channels, 9, 11)
    small = quantize(model.eval(), [x], progress=False)
    after = quantize(model[1:].eval(), [model[0](x)], progress=False)
    assert_same(small(x), after(model[0](x)))
    stages = [algorithm for _, algorithm in stages_run(small, x)]
    assert stages.index("elementwise") < stages.index("nearest")
