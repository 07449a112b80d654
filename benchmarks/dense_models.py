"""Networks that predict a value for each pixel, voxel or sample, and that no installed library offers."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        rows = self.norm(x).flatten(2).transpose(1, 2)
        heads = [layer(rows)[:, None] for layer in (self.query, self.key, self.value)]
        return x + self.out(F.scaled_dot_product_attention(*heads)[:, 0]).transpose(1, 2).reshape(x.shape)


def vae_decoder(widths: tuple[int, ...] = (256, 256, 128, 64)) -> nn.Module:
    """A latent diffusion model's, at half its width."""

    def unit(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.GroupNorm(32, inputs), nn.SiLU(), _conv(inputs, outputs)]

    def block(width: int) -> nn.Module:
        return Residual(*unit(width, width), *unit(width, width))

    layers = [_conv(4, widths[0]), block(widths[0]), PixelAttention(widths[0]), block(widths[0])]
    for before, width in itertools.pairwise(widths):
        layers += [nn.Upsample(scale_factor=2), _conv(before, width), block(width)]
    return nn.Sequential(*layers, *unit(widths[-1], 3))


class DenseBlock(nn.Module):
    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_conv(width + step * growth, growth) for step in range(4))
        self.last = _conv(width + 4 * growth, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for conv in self.convs:
            parts.append(F.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return self.last(torch.cat(parts, 1)) * 0.2 + x


def upscaler() -> nn.Module:
    """ESRGAN's, with six of its blocks."""
    steps = [layer for _ in range(2) for layer in (nn.Upsample(scale_factor=2), _conv(64, 64), nn.LeakyReLU(0.2))]
    return nn.Sequential(_conv(3, 64), Residual(*(DenseBlock() for _ in range(6)), _conv(64, 64)), *steps, _conv(64, 3))


class Fusion(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        first, second, third = (branch(x) for branch in self)
        return (first + second + third) / 3


def vocoder(width: int = 128) -> nn.Module:
    """HiFi-GAN's second configuration."""

    def pair(channels: int, taps: int, dilation: int) -> nn.Module:
        convs = (nn.Conv1d(channels, channels, taps, padding=taps // 2 * each, dilation=each) for each in (dilation, 1))
        return Residual(*(layer for conv in convs for layer in (nn.LeakyReLU(0.1), conv)))

    layers: list[nn.Module] = [nn.Conv1d(80, width, 7, padding=3)]
    for stride in (8, 8, 2, 2):
        width //= 2
        branches = (nn.Sequential(*(pair(width, taps, dilation) for dilation in (1, 3, 5))) for taps in (3, 7, 11))
        layers += [
            nn.LeakyReLU(0.1),
            nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2),
            Fusion(branches),
        ]
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Conv1d(width, 1, 7, padding=3), nn.Tanh())


class Crnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, pool in [
            (1, 64, 2),
            (64, 128, 2),
            (128, 256, 0),
            (256, 256, (2, 1)),
            (256, 512, 0),
            (512, 512, (2, 1)),
        ]:
            layers += [
                _conv(inputs, outputs),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
                *([nn.MaxPool2d(pool)] if pool else []),
            ]
        self.features = nn.Sequential(*layers, nn.Conv2d(512, 512, 2), nn.ReLU())
        self.lstm, self.head = nn.LSTM(512, 256, 2, bidirectional=True), nn.Linear(512, 97)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.features(x).squeeze(2).permute(2, 0, 1))[0])
