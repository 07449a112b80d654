"""The networks that are benchmarked, with seeded weights that keep activations at a realistic size."""

import os
from collections.abc import Callable

import torch
import torchvision
from torch import nn
from torch.utils import _pytree as pytree

from benchmarks import dense_models

MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"


class UNet(nn.Module):
    def __init__(self, base: int = 32, levels: int = 4) -> None:
        super().__init__()
        widths = [base << level for level in range(levels + 1)]
        self.down = nn.ModuleList(self.block(a, b) for a, b in zip([3, *widths], widths, strict=False))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(self.block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(base, 2, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        pairs = [
            (nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
            for width in (inputs, outputs)
        ]
        return nn.Sequential(*pairs[0], *pairs[1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class FirstOutput(nn.Module):
    """Peers take one tensor, and give one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return pytree.tree_leaves(self.model(x))[0]


def _yolo() -> nn.Module:
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel("yolo11n.yaml", verbose=False)


def _volume_unet() -> nn.Module:
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)


def _pretrained(name: str) -> nn.Module:
    import transformers

    return transformers.AutoModel.from_pretrained(name)


# Those that are no classifiers of torchvision's on 224 x 224 pixels, each with the size of a sample.
OTHERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "inception_v3": (lambda: torchvision.models.inception_v3(aux_logits=False, init_weights=False), (3, 299, 299)),
    "googlenet": (lambda: torchvision.models.googlenet(aux_logits=False, init_weights=False), (3, 224, 224)),
    "vgg11_bn_features": (lambda: torchvision.models.vgg11_bn().features, (3, 224, 224)),
    "unet": (UNet, (3, 256, 256)),
    "yolo11n": (lambda: FirstOutput(_yolo()), (3, 640, 640)),
    "deeplabv3_mobilenet": (
        lambda: FirstOutput(torchvision.models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None)),
        (3, 512, 512),
    ),
    "unet_3d": (_volume_unet, (1, 64, 64, 64)),
    "vae_decoder": (dense_models.vae_decoder, (4, 32, 32)),
    "upscaler": (dense_models.upscaler, (3, 64, 64)),
    "vocoder": (dense_models.vocoder, (80, 128)),
    "crnn": (dense_models.Crnn, (1, 32, 256)),
    "dinov2_small": (lambda: FirstOutput(_pretrained("facebook/dinov2-small")), (3, 224, 224)),
    "whisper_encoder": (lambda: FirstOutput(_pretrained(WHISPER).encoder), (80, 3000)),
    "minilm": (lambda: FirstOutput(_pretrained(MINILM)), (128,)),
}


def example(name: str, batch: int = 1) -> torch.Tensor:
    sizes = OTHERS[name][1] if name in OTHERS else (3, 224, 224)
    return torch.randint(1000, 20_000, (batch, *sizes)) if len(sizes) == 1 else torch.randn(batch, *sizes)


def build(name: str, size: int | None = None) -> nn.Module:
    torch.manual_seed(0)
    model = OTHERS[name][0]() if name in OTHERS else torchvision.models.get_model(name)
    if name.startswith("vit"):
        nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts at zero
    # Fresh batch norms do nothing, and activations then fade or explode. One pass gives them real statistics.
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for module in norms:
        module.momentum = None
        nn.init.uniform_(module.weight, 0.5, 1.0)
        nn.init.uniform_(module.bias, 0.0, 0.5)
    if norms:
        with torch.no_grad():
            model.train()(torch.randn(4, 3, size, size) if size else example(name, 4))
    return model.eval().requires_grad_(False)
