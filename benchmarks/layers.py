"""The convolution layers that the float and int8 suites share."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    size: int
    taps: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    batch: int = 1
    padded: bool = True
    one_dimensional: bool = False

    def pair(self, value: int, neutral: int = 1) -> list[int]:
        return [neutral if self.one_dimensional else value, value]

    @property
    def input_shape(self) -> list[int]:
        return [self.batch, self.inputs, *self.pair(self.size)]

    @property
    def weight_shape(self) -> list[int]:
        return [self.outputs, self.inputs // self.groups, *self.pair(self.taps)]

    @property
    def window(self) -> tuple[list[int], list[int], list[int], int]:
        padding = self.taps // 2 * self.dilation if self.padded else 0
        return self.pair(self.stride), self.pair(padding, 0), self.pair(self.dilation), self.groups

    def __str__(self) -> str:
        options = {"n": self.batch, "s": self.stride, "d": self.dilation, "g": self.groups}
        extras = "".join(f" {letter}{value}" for letter, value in options.items() if value > 1)
        return f"{'x'.join(map(str, self.pair(self.taps)))}{extras} {self.inputs}>{self.outputs}@{self.size}"


def depthwise(channels: int, size: int, taps: int = 3, stride: int = 1) -> Layer:
    return Layer(channels, channels, size, taps, stride, groups=channels)


GROUPS = {
    "3x3": [
        *(Layer(c, c, size) for c, size in [(64, 56), (128, 28), (256, 14), (512, 7), (64, 224), (256, 56), (512, 28)]),
        *(Layer(40, 72, 45), Layer(128, 128, 28, batch=8), Layer(512, 512, 7, batch=8)),
    ],
    "dense": [
        *(Layer(3, 64, 224, 7, 2), Layer(3, 32, 224, 3, 2), Layer(64, 128, 56, 3, 2)),
        *(Layer(256, 256, 33, dilation=2), Layer(32, 64, 28, 5), Layer(16, 96, 112, 1), Layer(256, 64, 56, 1)),
        *(Layer(64, 256, 56, 1), Layer(1024, 256, 14, 1), Layer(512, 2048, 7, 1), Layer(256, 512, 56, 1, 2)),
    ],
    "thin": [
        *(depthwise(32, 112), depthwise(144, 56, stride=2), depthwise(384, 14), depthwise(960, 7)),
        *(depthwise(120, 28, 5), depthwise(96, 56, 7), Layer(128, 128, 56, groups=32), Layer(1, 1, 512, 5)),
        Layer(64, 3, 256),
    ],
    "large filter": [
        *(Layer(64, 64, 64, 9), Layer(32, 32, 96, 11)),
        *(Layer(32, 32, 128, 16, batch=4, padded=False), Layer(16, 16, 96, 32, padded=False)),
    ],
    "1-D": [
        *(Layer(64, 64, 16000, 7, dilation=dilation, one_dimensional=True) for dilation in (1, 9)),
        Layer(256, 256, 16000, 31, groups=256, one_dimensional=True),
    ],
}


def random_layers(count: int) -> list[Layer]:
    """Layers like those of real networks, where channels grow as the image shrinks. They expose cliffs in the plan."""
    rng, layers = random.Random(0), []
    for _ in range(count):
        size = round(2 ** rng.uniform(2.5, 7.3))
        inputs, outputs = (max(8, round(2 ** rng.uniform(9.5, 12.7) / size / 8) * 8) for _ in range(2))
        taps, stride, batch = (
            rng.choice([1, 1, 1, 3, 3, 3, 3, 5, 7]),
            rng.choice([1, 1, 1, 2]),
            rng.choice([1, 1, 1, 2, 4]),
        )
        dilation, groups, kind = rng.choice([1] * 8 + [2, 4]) if taps == 3 else 1, 1, rng.random()
        if kind < 0.2:
            outputs, groups, taps = inputs, inputs, max(taps, 3)
        elif kind < 0.3:
            width = rng.choice([4, 8, 16, 24, 48])
            groups = max(2, inputs // width)
            inputs = outputs = groups * width
        elif kind < 0.35:
            inputs = rng.choice([1, 3, 4])
        elif kind < 0.4:
            outputs = rng.choice([1, 2, 3, 5, 21])
        layers.append(Layer(inputs, outputs, size, taps, stride, dilation, groups, batch))
    return layers
