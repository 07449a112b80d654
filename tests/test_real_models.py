import pytest
import timm
import torch
import torchvision
import transformers
from networks import ATEN_KERNELS, assert_same_behaviour, operators_run, ready
from support import as_saved, assert_near, scripted
from torch import nn

from benchmarks import models
from torch_ext import optimize

QUICK = ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1", "unet"]
SLOW = [
    *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet", "inception_v3"),
    *("mnasnet1_0", "mobilenet_v2", "regnet_y_400mf", "resnet50", "resnext50_32x4d", "vgg11_bn", "wide_resnet50_2"),
]


def slow(names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", [*QUICK, *slow(SLOW)])
def test_convolutional_network_runs_on_our_kernels_at_other_sizes(name):
    model = models.build(name, 128)
    fast = optimize(model, (torch.randn(1, 3, 128, 128),))
    x = torch.randn(2, 3, 96, 144) if name == "unet" else torch.randn(2, 3, 101, 150)
    # With random weights, PyTorch's own result for these two is 1e-5 from the one in float64.
    assert_same_behaviour(fast, model, x, tolerance=4e-5 if name in ("googlenet", "inception_v3") else 1e-5)
    assert not ATEN_KERNELS & set(operators_run(fast, x))


@pytest.mark.parametrize("name", slow(["vit_b_32", "swin_t", "maxvit_t"]))
def test_transformer_families(name):
    model = models.build(name)
    for parameter in model.parameters():  # ViT's head starts at zero
        parameter += torch.randn_like(parameter) * 0.01
    assert_same_behaviour(optimize(model, (torch.randn(1, 3, 224, 224),)), model, torch.randn(2, 3, 224, 224))


@pytest.mark.parametrize(
    "name",
    ["test_efficientnet", *slow(["tf_efficientnet_lite0", "resnetv2_50", "ghostnet_100", "repvgg_a0", "nf_regnet_b0"])],
)
def test_timm_model(name):
    model = ready(timm.create_model(name))
    fast = optimize(model, (torch.randn(1, 3, 128, 128),))
    x = torch.randn(2, 3, 160, 192)
    assert_same_behaviour(fast, model, x)
    assert "aten::convolution" not in operators_run(fast, x)
    assert fast.num_classes == model.num_classes


@pytest.mark.parametrize("name", ["lraspp_mobilenet_v3_large", *slow(["deeplabv3_resnet50"])])
def test_segmentation_model(name):
    model = ready(torchvision.models.get_model(name, weights_backbone=None))
    fast = optimize(model, (torch.randn(1, 3, 96, 96),))
    x = torch.randn(2, 3, 77, 130)
    assert_same_behaviour(fast, model, x)
    assert_near(as_saved(fast)(x)["out"], fast(x)["out"])


def test_hugging_face_model():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
    model = ready(transformers.ResNetForImageClassification(config))
    fast = optimize(model, example_kwargs={"pixel_values": torch.randn(1, 3, 224, 224)})
    x = torch.randn(2, 3, 97, 120)
    assert_near(fast(pixel_values=x).logits, model(pixel_values=x).logits.detach(), 1e-5)
    assert type(fast(x)) is type(model(x))
    assert fast.config.id2label == model.config.id2label
    assert not ATEN_KERNELS & set(operators_run(fast, x))
    with pytest.raises(ValueError, match="output_hidden_states"):
        fast(pixel_values=x, output_hidden_states=True)


def test_detector_is_optimized_in_parts():
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torchvision.ops.FrozenBatchNorm2d
    )
    model = ready(
        detection.FasterRCNN(
            backbone, 4, min_size=128, max_size=192, rpn_post_nms_top_n_test=20, box_detections_per_img=3
        )
    )
    fast = optimize(model, ([torch.rand(3, 100, 120)],))
    assert "backbone runs as one graph" in fast.report
    assert "backbone.body.conv1: fused_conv2d + mul + add + relu" in fast.report
    images = [torch.rand(3, 90, 131), torch.rand(3, 111, 80)]
    assert_same_behaviour(fast, model, images, tolerance=1e-2)
    assert "aten::convolution" not in operators_run(fast, images)
    for saved in scripted(fast):
        assert_near(saved(images)[1][0]["scores"], fast(images)[0]["scores"], 1e-5)


class Audio(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(
            nn.utils.weight_norm(nn.Conv1d(1, 16, 7, padding=3, padding_mode="reflect")),
            nn.LeakyReLU(0.1),
            nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 16, 4, padding="same", dilation=3)),
            nn.BatchNorm1d(16),
            nn.GELU(),
            nn.ConstantPad1d((3, 0), 0.0),
            nn.Conv1d(16, 16, 4, stride=2),
        )
        self.gru = nn.GRU(16, 16, batch_first=True)
        self.decode = nn.Sequential(nn.ConvTranspose1d(16, 8, 4, 2, 1), nn.ReLU(), nn.Conv1d(8, 1, 5, padding="same"))

    def forward(self, wave):
        return self.decode(self.gru(self.encode(wave).mT)[0].mT)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_audio_model():
    model = ready(Audio())
    fast = optimize(model, (torch.randn(1, 1, 64),))
    assert "fused_conv2d + batch_norm + gelu" in fast.report
    wave = torch.randn(3, 1, 201)
    for runner in (fast, *scripted(fast)):
        assert_same_behaviour(runner, model, wave)
    assert "aten::convolution" not in operators_run(fast, wave)
