"""The networks that are benchmarked, with seeded weights that keep activations at a realistic size."""

import torch
import torchvision
from torch import nn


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


def input_size(name: str) -> int:
    return {"inception_v3": 299, "unet": 256}.get(name, 224)


def build(name: str, size: int | None = None) -> nn.Module:
    torch.manual_seed(0)
    if name == "unet":
        model: nn.Module = UNet()
    elif name == "vgg11_bn_features":
        model = torchvision.models.vgg11_bn().features
    else:
        options = {"aux_logits": False, "init_weights": False} if name in ("inception_v3", "googlenet") else {}
        model = torchvision.models.get_model(name, **options)
    # Fresh batch norms do nothing, and activations then fade or explode. One pass gives them real statistics.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.uniform_(module.weight, 0.5, 1.0)
            nn.init.uniform_(module.bias, 0.0, 0.5)
    size = size or input_size(name)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, size, size))
    return model.eval().requires_grad_(False)
