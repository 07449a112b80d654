"""Attention, 3-D convolution, norms and resizing, and random layers of those kinds."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ext
from benchmarks.timing import Contest, Row, check_close
from torch_ext import functional

LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
VOLUME = """torch_ext program 2
input
conv inputs=0 weight=0 bias=1 stride=1,1,1 padding=1,1,1,1,1,1 dilation=1,1,1 groups=1
output inputs=1 planar=0"""


def _against_pytorch(name: str, *args: Any, flops: float = 0, **kwargs: Any) -> Contest:
    theirs, ours = (partial(getattr(module, name), *args, **kwargs) for module in (F, functional))
    check_close(ours(), theirs())
    return Contest({f"F.{name}": theirs}, ours, flops)


def attention(heads: int, queries: int, keys: int, depth: int, kind: str = "") -> Contest:
    q, k, v = (torch.randn(1, heads, tokens, depth) for tokens in (queries, keys, keys))
    mask = (torch.arange(keys) < keys * 3 // 4).view(1, 1, 1, -1) if kind == "padded" else None
    flops = heads * queries * keys * depth * (2 if kind == "causal" else 4)
    return _against_pytorch("scaled_dot_product_attention", q, k, v, mask, is_causal=kind == "causal", flops=flops)


def volume(inputs: int, outputs: int, size: int) -> Contest:
    """Both sides keep their weights packed, and are channels-last."""
    conv = nn.Conv3d(inputs, outputs, 3, padding=1).eval().to(memory_format=LAST[5])
    x, ones = torch.randn(1, inputs, size, size, size).contiguous(memory_format=LAST[5]), [1, 1, 1]
    packed = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, ones, ones, ones, 1, x.shape)
    theirs = partial(torch.ops.mkldnn._convolution_pointwise, x, packed, conv.bias, ones, ones, ones, 1, "none", [], "")
    ours = partial(torch.ops.torch_ext.run_program, VOLUME, [x], [conv.weight, conv.bias])
    check_close(ours()[0], theirs())
    return Contest({"oneDNN": theirs}, ours, 2 * conv.weight.numel() * size**3)


def _against_a_copy(make: Callable[[], Contest]) -> Contest:
    contest = make()
    larger: Tensor = contest.ours()
    copy = partial(torch.empty_like(larger).copy_, larger)
    return Contest({"a copy": copy}, contest.ours, beside=contest.peers)


def _image(channels: int, size: int, last: bool) -> Tensor:
    return torch.randn(1, channels, size, size).contiguous(memory_format=LAST[4] if last else torch.contiguous_format)


def layer_norm(tokens: int, width: int) -> Contest:
    return _against_pytorch("layer_norm", torch.randn(tokens, width), [width], *torch.randn(2, width))


def group_norm(channels: int, size: int, last: bool) -> Contest:
    return _against_pytorch("group_norm", _image(channels, size, last), 32, *torch.randn(2, channels))


def resize(channels: int, size: int, factor: int, last: bool, mode: str = "bilinear") -> Contest:
    return _against_pytorch("interpolate", _image(channels, size, last), scale_factor=factor, mode=mode)


def softmax(rows: int, width: int, dim: int) -> Contest:
    return _against_pytorch("softmax", torch.randn(rows, width), dim)


def recurrent(kind: type[nn.RNNBase], size: int, batch: int, bidirectional: bool) -> Contest:
    layer, x = kind(size, size, bidirectional=bidirectional).eval(), torch.randn(50, batch, size)
    ours = partial(torch_ext.optimize(layer, (x,)), x)
    check_close(ours()[0], layer(x)[0])
    return Contest({"PyTorch": partial(layer, x)}, ours)


def _row(group: str, make: Callable[..., Contest], args: Any, target: float | None = None, wrap: Any = None) -> Row:
    name = " ".join([make.__name__, *(str(getattr(each, "__name__", each)) for each in args)])
    return Row(group, name, partial(make, *args) if wrap is None else partial(wrap, partial(make, *args)), target)


def rows() -> Iterator[Row]:
    sizes = [(12, 197, 197, 64), (6, 1500, 1500, 64), (12, 128, 128, 32, "padded"), (1, 4096, 4096, 128)]
    for args in [*sizes, (8, 512, 512, 64, "causal"), (6, 1, 1500, 64)]:
        yield _row("attention", attention, args, 1.3)
    for args in [(16, 16, 64), (32, 64, 32), (128, 128, 16), (1, 32, 64)]:
        yield _row("3x3x3", volume, args, 2)
    passes: list[Any] = [(layer_norm, 197, 768), (layer_norm, 1500, 384)]
    for last in (False, True):
        passes += [(group_norm, 128, 128, last), (resize, 64, 128, 2, last), (resize, 21, 65, 8, last)]
    for make, *args in passes:
        yield _row("norms and resizing", make, args, 1 / 1.5, _against_a_copy)


def sweep() -> Iterator[Row]:
    pick = random.Random(0).choice
    for _ in range(12):
        tokens, last = pick([7, 16, 49, 77, 130, 600]), pick([False, True])
        layers = [
            (attention, pick([1, 4, 12]), pick([1, tokens, tokens]), tokens, pick([16, 32, 64, 80])),
            (volume, pick([4, 24, 48, 96]), pick([8, 32, 96]), pick([6, 12, 20])),
            (layer_norm, tokens * pick([1, 8]), pick([48, 96, 320, 1024])),
            (group_norm, pick([32, 96, 320]), pick([8, 24, 64]), last),
            (resize, pick([3, 19, 64, 256]), pick([10, 40]), pick([2, 4]), last, pick(["nearest", "bilinear"])),
            (softmax, tokens * 8, pick([10, 49, 1000]), pick([0, 1, 1])),
            (recurrent, pick([nn.LSTM, nn.GRU]), pick([32, 128, 512]), pick([1, 1, 8]), last),
        ]
        yield from (_row(f"sweep {make.__name__}", make, args) for make, *args in layers)
