"""Random programs of layers, in format version 2, each with the values that the single operators give."""

import re

import torch
from cases import ACTIVATIONS, pair
from support import assert_same, ops, random_bytes, scrambled, unit_filter

HEADER = "torch_ext program 2"


class RandomProgram:
    """Each step is written as a line, and is run by its own operator."""

    def __init__(self, rng):
        self.rng, self.lines, self.weights = rng, ["input"], []
        size = rng.choice([6, 12, 40])
        self.values = [
            scrambled(
                rng,
                torch.randn(rng.choice([1, 1, 2]), rng.choice([3, 16, 20]), rng.randint(1, size), rng.randint(1, size)),
            )
        ]
        self.inputs = self.values[:1]
        steps = [
            self.conv,
            self.block,
            self.block,
            self.concatenate,
            self.concatenate,
            self.gate,
            self.pool,
            self.split,
            self.up,
            self.int8,
            self.int8,
            self.norm,
            self.resize,
            self.multiply,
            self.attend,
        ]
        for _ in range(rng.randint(1, 8)):
            rng.choice(steps)(rng.choice([len(self.values) - 1 if self.values[-1].dim() == 4 else 0, self.image()]))

    def image(self, like=None):
        def fits(x):
            return (x.dtype, x.dim()) == (torch.float32, 4) and (
                like is None or x.shape[2:] == self.values[like].shape[2:]
            )

        return self.rng.choice([index for index, x in enumerate(self.values) if fits(x)])

    def add(self, kind, value, **fields):
        def spelt(item):
            if isinstance(item, torch.Tensor):
                self.weights.append(item)
                return len(self.weights) - 1
            return item

        lists = {
            name: item if isinstance(item, list | tuple) else [item]
            for name, item in fields.items()
            if item is not None
        }
        self.lines.append(
            " ".join([kind, *(f"{name}={','.join(str(spelt(x)) for x in items)}" for name, items in lists.items())])
        )
        self.values.append(value)
        return len(self.values) - 1

    def conv(self, at, outputs=None, taps=None, groups=1, stride=1, may_add=True):
        rng, x = self.rng, self.values[at]
        other = self.image(at)
        residual = other if may_add and stride == 1 and rng.random() < 0.5 else None
        outputs = self.values[other].size(1) if residual is not None else outputs or rng.choice([5, 16, 24, 70])
        taps, activation = taps or rng.choice([1, 1, 3]), rng.choice(list(ACTIVATIONS))
        w, bias = unit_filter((outputs, x.size(1) // groups, taps, taps)), torch.randn(outputs)
        window = {"stride": [stride] * 2, "padding": [taps // 2] * 4, "dilation": [1, 1], "groups": groups}
        y = ops.fused_conv2d(
            x, w, bias, None if residual is None else self.values[other], *window.values(), *activation
        )
        return self.add("conv", y, inputs=at, weight=w, bias=bias, residual=residual, activation=activation, **window)

    def block(self, at):
        width = self.rng.choice([16, 40, 96, 150])
        wide = self.conv(at, width, may_add=False)
        mixed = self.conv(wide, width, self.rng.choice([3, 5]), width, self.rng.choice([1, 2]), may_add=False)
        self.conv(mixed, taps=1) if self.rng.random() < 0.8 else None

    def concatenate(self, at, parts=None):
        parts = parts or [at, *(self.image(at) for _ in range(self.rng.randint(1, 2)))]
        activation = self.rng.choice([None, None, ("relu", 0, 0)])
        y = ops.fused_elementwise([self.values[part] for part in parts], None, None, None, None, *activation or ())
        self.add("pass", y, inputs=parts, activation=activation)

    def gate(self, at):
        x = self.values[at]
        gate = self.add("mean", ops.global_avg_pool2d(x), inputs=at)
        self.conv(
            self.add("pass", ops.fused_elementwise([x], None, self.values[gate], None, None), inputs=at, gate=gate)
        )

    def pool(self, at):
        x, window = self.values[at], {"kernel": [3, 3], "stride": [self.rng.randint(1, 2)] * 2, "padding": [1] * 4}
        arguments = x, window["kernel"], window["stride"], [1, 1]
        if self.rng.random() < 0.5:
            self.add("max_pool", ops.max_pool2d(*arguments), inputs=at, **window, dilation=[1, 1], ceil_mode=0)
        else:
            self.add("avg_pool", ops.avg_pool2d(*arguments), inputs=at, **window, ceil_mode=0, count_padding=1)

    def split(self, at):
        x = self.values[at]
        if (half := x.size(1) // 2) == 0:
            return
        low, high = (self.add("slice", x[:, a : a + half], inputs=at, channels=[a, a + half]) for a in (0, half))
        if self.rng.random() < 0.5:
            self.add("interleave", ops.interleave_channels(self.values[low], self.values[high]), inputs=[low, high])
        else:
            self.concatenate(at, [low, high, self.conv(high)])

    def up(self, at):
        x = self.values[at]
        w = torch.randn(x.size(1), 8, 3, 2) / x.size(1)
        y = ops.fused_conv_transpose2d(x, w, None, [2, 1], [0, 0], [1, 0])
        self.add("transposed_conv", y, inputs=at, weight=w, stride=[2, 1], padding=[0] * 4, extra=[1, 0])

    def int8(self, at):
        x, own = self.values[at], pair(0.05, 120)
        q = self.add(
            "pass", ops.fused_elementwise([x], None, None, None, None, output_range=own), inputs=at, output_range=own
        )
        if self.rng.random() < 0.5:
            width, ranges = self.rng.choice([16, 40, 70]), [own, pair(0.04, 7), pair(0.03, self.rng.choice([0, 131]))]
            wide = self.int8_conv(q, ranges[0], width, 1, ranges[1])
            mixed = self.int8_conv(wide, ranges[1], width, self.rng.choice([3, 5]), ranges[2], width)
            q = self.int8_conv(mixed, ranges[2], 16, 1, own)
        if self.rng.random() < 0.3:
            other = self.rng.choice([own, pair(0.07, 3)])
            parts = [q, self.int8_conv(q, own, 5, 3, other)]
            y = ops.fused_elementwise([self.values[i] for i in parts], [own, other], None, None, None, output_range=own)
            q = self.add("pass", y, inputs=parts, ranges=[own, other], output_range=own)
        self.int8_up(q, own) if self.rng.random() < 0.3 else self.int8_conv(q, own, 20, self.rng.choice([1, 3]), None)

    def int8_conv(self, at, own, outputs, taps, output_range, groups=1):
        x, activation = self.values[at], self.rng.choice([("relu", 0, 0), ("coarse_silu", 0, 0), ("hardswish", 0, 0)])
        w, bias = random_bytes((outputs, x.size(1) // groups, taps, taps), torch.int8), torch.randn(outputs)
        scale = torch.rand(outputs) / 99 / w[0].numel() ** 0.5
        window = {"stride": [1, 1], "padding": [taps // 2] * 4, "dilation": [1, 1], "groups": groups}
        y = ops.quantized_conv2d(x, own, w, scale, bias, *window.values(), output_range, *activation)
        terms = {"scale": scale, "bias": bias, "output_range": output_range, "activation": activation}
        return self.add("int8_conv", y, inputs=at, ranges=own, weight=w, **terms, **window)

    def int8_up(self, at, own):
        x, stride = self.values[at], [self.rng.randint(1, 4), 2]
        w, scale, bias = random_bytes((x.size(1), 9, 3, 2), torch.int8), torch.rand(9) / 999, torch.randn(9)
        sums = torch.conv_transpose2d(x.double() - own[1], w.double(), None, stride)
        y = sums.float() * (scale * own[0]).view(-1, 1, 1) + bias.view(-1, 1, 1)
        window = {"stride": stride, "padding": [0] * 4, "extra": [0, 0]}
        self.add("int8_transposed_conv", y, inputs=at, ranges=own, weight=w, scale=scale, bias=bias, **window)

    def norm(self, at):
        at = self.conv(at)  # channels-last, since the layout decides the last bit
        x = self.values[at].contiguous(memory_format=torch.channels_last)
        weight, bias, kind = *torch.randn(2, x.size(1)), self.rng.randrange(3)
        if kind == 0 and x.size(1) > 1 and x[0, 0].numel() > 1:
            self.add(
                "group_norm",
                ops.group_norm(x, 1, weight, bias),
                inputs=at,
                groups=1,
                scale=weight,
                shift=bias,
                epsilon=1e-5,
            )
        elif kind == 1:
            y = ops.layer_norm(x.movedim(1, -1), [x.size(1)], weight, bias).movedim(-1, 1)
            self.add("layer_norm", y, inputs=at, scale=weight, shift=bias, epsilon=1e-5)
        else:
            self.add("softmax", ops.softmax(x.movedim(1, -1), -1).movedim(-1, 1), inputs=at, axis=1)

    def resize(self, at):
        x, size = self.values[at], [self.rng.randint(1, 20) for _ in range(2)]
        if x.size(1) % 4 == 0 and self.rng.random() < 0.5:
            self.add("pixel_shuffle", torch.pixel_shuffle(x, 2), inputs=at, size=2)
        else:
            self.add(
                "resize", ops.interpolate(x, size, None, "linear"), inputs=at, size=size, linear=1, align_corners=0
            )

    def multiply(self, at):
        other = self.conv(at, 1, may_add=False)
        self.add("multiply", self.values[at].relu() * self.values[other], inputs=[at, other], left=("relu", 0, 0))

    def attend(self, at):
        x, causal = self.values[at], self.rng.randrange(2)
        y = ops.scaled_dot_product_attention(x, x, x, None, bool(causal), 0.5).transpose(1, 2).flatten(2)
        self.add("attention", y, inputs=[at] * 3, heads=[x.size(1)] * 3, factor=0.5, causal=causal, spelt_out=0)

    def text(self, outputs):
        return "\n".join([HEADER, *self.lines, *(f"output inputs={at} planar={planar}" for at, planar in outputs)])

    def whole_text(self):
        return self.text([(at, 0) for at in range(len(self.values))])


def check_random_program(rng):
    program = RandomProgram(rng)
    chosen = [len(program.values) - 1, *rng.choices(range(len(program.values)), k=rng.choice([0, 0, 1, 3]))]
    outputs = [(at, rng.randrange(2)) for at in chosen]
    results = ops.run_program(program.text(outputs), program.values[:1], program.weights)
    for result, (at, planar) in zip(results, outputs, strict=True):
        assert_same(result, program.values[at])
        assert result.is_contiguous(
            memory_format=torch.contiguous_format if planar or result.dim() < 4 else torch.channels_last
        )
    assert len({tensor.data_ptr() for tensor in [*results, program.values[0]]}) == len(results) + 1


def damaged(rng, text):
    numbers = list(re.finditer(r"\d+", text))
    start, end = rng.choice(numbers).span()
    kind = rng.randrange(5)
    if kind < 2:
        return text[:start] + str(rng.choice([-1, 0, 1, 2, 3, 7, 2**31 - 1, 2**31, 2**63])) + text[end:]
    if kind == 2:
        return text[:start] + chr(rng.randrange(256)) + text[end + rng.choice([0, 5, 50, 10_000]) :]
    words = re.split(r"(\s)", text)
    a, b = rng.randrange(len(words)), rng.randrange(len(words))
    words[a] = words[b] if kind == 3 else ""
    return "".join(words)
