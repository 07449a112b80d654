"""The models behind the files in tests/saved. Pickles name these classes, and state_dicts their layers: change none."""

import collections

import torch
import torch.nn.functional as F
from torch import nn

import torch_ext


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 4, 4)
        self.token, self.gain = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.rand(8) + 0.5)
        self.norm, self.qkv, self.project = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.patches(x).flatten(2).mT
        x = torch.cat([self.token.expand(x.size(0), -1, -1), x], 1)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind(0)
        x = x + self.gain * self.project(((q @ k.mT / 2).softmax(-1) @ v).transpose(1, 2).flatten(2))
        x = x + F.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x))
        return self.head(self.encoder(x)[:, 0])


def unit(inputs, outputs, taps, stride=1, groups=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.expand = unit(3, 8, 3, 2), unit(8, 16, 1, activation=nn.Hardswish)
        self.depthwise, self.project = unit(16, 16, 5, groups=16), unit(16, 8, 1, activation=nn.Identity)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 4, 1), nn.ReLU(True), nn.Conv2d(4, 16, 1), nn.Hardsigmoid()
        )
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(self.expand(x))
        return self.head((self.project(y * self.gate(y)) + x).mean((2, 3)))


class Detector(nn.Module):
    """One stage, with a head that decodes its boxes in place."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.down = unit(3, 8, 3, 2), unit(4, 4, 3), unit(12, 8, 3, 2)
        self.merge, self.head = unit(16, 8, 1), nn.Conv2d(8, 12, 1)
        self.register_buffer("anchors", torch.rand(1, 2, 1, 1, 2) + 1)

    def forward(self, x):
        fine = self.stem(x)
        kept, other = fine.chunk(2, 1)
        coarse = F.max_pool2d(self.down(torch.cat([kept, other, other + self.inner(other)], 1)), 3, 1, 1)
        y = self.head(self.merge(torch.cat([fine, F.interpolate(coarse, scale_factor=2.0)], 1)))
        batch, _, height, width = y.shape
        y = y.view(batch, 2, 6, height, width).permute(0, 1, 3, 4, 2).contiguous().sigmoid()
        y[..., 0] = y[..., 0] * 2 + torch.arange(width, dtype=y.dtype)
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors
        return y.view(batch, -1, 6)


class InParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Excited(), nn.Linear(3, 2)

    def forward(self, x):
        y = self.body(x)
        return self.head(y if bool(x.sum() > 0) else -y)


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.ConvTranspose2d(3, 6, 4, 2, 1), nn.BatchNorm2d(6), nn.ReLU())
        self.along = nn.ConvTranspose1d(6, 2, 3, 2, 1, 1)

    def forward(self, x):
        return self.along(self.up(x).mean(2))


class Packed(nn.Module):
    """Built from our own modules, and not optimized."""

    def __init__(self):
        super().__init__()
        self.conv = torch_ext.nn.Conv2d(3, 6, 3, padding="same")
        weight = torch.randint(-128, 128, (4, 6, 3, 3), dtype=torch.int8)
        self.qconv = torch_ext.nn.QuantizedConv(weight, 0.01, input_scale=0.05, input_zero_point=100, padding=1)

    def forward(self, x):
        y = self.conv(x)
        return self.qconv((x.repeat(1, 2, 1, 1) * 16 + 100).clamp(0, 255).to(torch.uint8)) + y[:, :4]


class Mixed(nn.Module):
    """The steps that came with format version 2."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 4, 1, padding_mode="reflect"), nn.PReLU(8), nn.PixelShuffle(2), nn.GroupNorm(2, 2)),
            *(nn.Mish(), nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.Conv2d(2, 4, 1), nn.Softmax(1)),
        )
        self.volume = nn.Sequential(
            *(nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ELU(), nn.MaxPool3d(2)),
            nn.ConvTranspose3d(4, 4, 2, 2, groups=2),
        )
        self.lstm, self.mix, self.norm = (
            nn.LSTM(4, 3, batch_first=True, bidirectional=True),
            nn.Linear(6, 8),
            nn.RMSNorm(4),
        )

    def forward(self, x):
        rows = self.volume(self.image(x)[:, None] * 9).mean((2, 3)).mT
        a, b = self.mix(self.lstm(rows)[0]).chunk(2, -1)
        return self.norm(a.tanh() * b)


MODELS = {
    "mixed": Mixed,
    "transformer": Transformer,
    "excited": Excited,
    "detector": Detector,
    "parts": InParts,
    "transposed": Transposed,
}


class Queries(nn.Module):
    """Captured on a batch of one, format version 1 fixed that batch, and folded `ask` away."""

    def __init__(self):
        super().__init__()
        self.conv, self.queries, self.ask = nn.Conv2d(3, 4, 1), nn.Parameter(torch.randn(1, 5, 4)), nn.Linear(4, 4)

    def forward(self, x):
        order = torch.arange(x.size(0))[:, None, None]
        return self.ask(self.queries.expand(x.size(0), -1, -1)) @ self.conv(x).flatten(2) + order


class Token(Queries):
    """The same, where it only stored a token as expanded."""

    def forward(self, x):
        order = torch.arange(x.size(0))[:, None, None]
        return self.ask(torch.cat([self.queries.expand(x.size(0), -1, -1), self.conv(x).flatten(2).mT], 1)) + order


Result = collections.namedtuple("Result", "hidden heads")
torch.utils._pytree._register_namedtuple(Result, serialized_type_name="saved_models.Result")


class Structured(nn.Module):
    """It takes ids, a mask and an option, and returns a class of its own."""

    def __init__(self):
        super().__init__()
        self.table, self.a, self.b = nn.Embedding(20, 16), nn.Linear(16, 48), nn.Linear(16, 4)

    def forward(self, ids, *, mask=None, pooled=False):
        q, k, v = self.a(self.table(ids) + torch.arange(ids.size(1))[:, None] / 8).chunk(3, -1)
        hidden = F.scaled_dot_product_attention(q, k, v, mask[:, None])
        return Result(hidden, {"scores": self.b(hidden.mean(1) if pooled else hidden)})


class Windows(nn.Module):
    """It gathers pixels into shifted windows, and has a GRU and a 1-D filter."""

    def __init__(self):
        super().__init__()
        self.conv, self.mix = nn.Conv2d(3, 16, 2, 2), nn.Linear(16, 16)
        self.gru, self.along = nn.GRU(16, 6, 2, batch_first=True), nn.Conv1d(6, 4, 3)

    def forward(self, x):
        y = self.conv(x).permute(0, 2, 3, 1).roll((-2, -2), (1, 2))
        batch, height, width, channels = y.shape
        y = y.view(batch, height // 4, 4, width // 4, 4, channels).transpose(2, 3).reshape(-1, 16, channels)
        return self.along(self.gru(self.mix(y))[0].mT)


class Volume(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv3d(1, 8, 3, padding=1), nn.BatchNorm3d(8), nn.ReLU(), nn.ConvTranspose3d(8, 2, 2, 2))
        )

    def forward(self, x):
        return self.layers(x[:, None])[..., ::4, ::4]


class Trained(nn.Module):
    """With the fake quantizers that training for int8 leaves, and optionally a branch that keeps it in parts."""

    def __init__(self, branches=False):
        super().__init__()
        ao = torch.ao.quantization
        self.branches, self.body = branches, nn.Sequential(ao.QuantStub(), nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1))
        self.body.qconfig = ao.get_default_qat_qconfig("qnnpack")
        ao.prepare_qat(self.body, inplace=True)(torch.randn(4, 3, 16, 16))
        for module in self.body.apply(ao.disable_observer).modules():
            module.qconfig = None  # it holds local functions, which do not pickle

    def forward(self, x):
        return self.body(-x if self.branches and bool(x.sum() > 0) else x)


MODELS |= {"windows": Windows, "volume": Volume, "trained": Trained, "trained_parts": lambda: Trained(True)}


class AnchorFree(nn.Module):
    """A detector that keeps its anchors for the latest size. Format version 2 left it in Python."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([unit(3, 8, 3, 2), unit(8, 8, 3, 2), unit(8, 8, 3, 2)])
        self.heads = nn.ModuleList(nn.Conv2d(8, 5, 1) for _ in range(3))
        self.shape, self.anchors = None, torch.empty(0)

    def forward(self, x):
        maps = [head(x := stage(x)) for stage, head in zip(self.stages, self.heads, strict=True)]
        if self.shape != maps[0].shape:
            grids = [torch.meshgrid(*(torch.arange(n) + 0.5 for n in y.shape[2:]), indexing="ij") for y in maps]
            self.shape, self.anchors = maps[0].shape, torch.cat([torch.stack(each).flatten(1) for each in grids], 1)
        near, far, scores = torch.cat([y.flatten(2) for y in maps], 2).split([2, 2, 1], 1)
        return torch.cat([self.anchors - near, self.anchors + far, scores.sigmoid()], 1)


MODELS["anchor_free"] = AnchorFree


class VolumeInParts(Volume):
    """Format version 2 did not optimize its first submodule, and named an output's constant otherwise."""

    def __init__(self):
        super().__init__()
        self.head = WithConstant()

    def forward(self, x):
        return self.head(super().forward(-x if bool(x.sum() > 0) else x))


class WithConstant(nn.Linear):
    def __init__(self):
        super().__init__(8, 2)

    def forward(self, x):
        return super().forward(x), self.bias * 2


MODELS["volume_parts"] = VolumeInParts


class Language(nn.Module):
    """The operators that came with format version 3."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(512, 64), nn.Linear(64, 20)

    def forward(self, x):
        ids = (x[:, 0, 0] > 0).long().cumsum(1) * 7 % 512
        y = self.mix(self.table(ids)).float()
        y = F.pad(y.roll(1, 1), (1, 2)) * torch.arange(y.size(1))[:, None].cos()
        return torch.where(y > y.mean(-1, keepdim=True), y, y / 2).mT @ y.max(-1, keepdim=True).values


MODELS["language"] = Language


class Padded(nn.Module):
    """A classifier whose padded tokens are skipped."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 8), nn.Linear(8, 8)])
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x, mask = x[:, 0].float(), x[:, 1, None, :, 0].float() > 0
        for layer in self.layers:
            x = F.scaled_dot_product_attention(y := layer(x), y * 2, y.sin(), mask)
        return self.head(x[:, 0])


MODELS["padded"] = Padded


class Scattered(Excited):
    """In bfloat16, its filters stay 16 bits wide. It also has an `index_copy`."""

    def forward(self, x):
        y = super().forward(x)
        return y.repeat(1, 2).index_copy(1, torch.tensor([4, 0, 1]), y * 2)


MODELS["scattered"] = Scattered


class Biased(nn.Module):
    """It keeps a table that it makes from its weights. Its stored state_dict holds a graph for each layer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1)
        self.biases, self.tables = nn.Parameter(torch.randn(3)), {}

    def forward(self, x):
        if "cpu" not in self.tables:
            self.tables["cpu"] = self.biases[torch.arange(8) % 3, None, None]
        return self.last(self.first(x) + self.tables["cpu"])


class WithoutAutocast(nn.Module):
    """Its stored state_dict holds a graph for each layer too."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        x = self.first(x)
        with torch.autocast("cpu", enabled=False):
            return self.last(x @ x.mT)


MODELS |= {"biased": Biased, "without_autocast": WithoutAutocast}
