from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import torch_ext
from benchmarks.layers import GROUPS, Layer, random_layers
from benchmarks.timing import Contest, Row, check_close
from torch_ext._library import native

TARGETS = {"3x3": 2.2, "dense": 1.0, "thin": 1.5, "large filter": 2.0}
SWEEP_LAYERS = 300


def contest(layer: Layer, packed: bool, dtype: torch.dtype = torch.float32) -> Contest:
    layout = torch.channels_last if packed else torch.contiguous_format
    x = torch.randn(layer.input_shape, dtype=dtype).contiguous(memory_format=layout)
    module = torch_ext.nn.Conv2d(layer.inputs, layer.outputs, layer.weight_shape[2:], *layer.window, dtype=dtype)
    module.requires_grad_(False)
    weight, bias = module.weight.contiguous(memory_format=layout), module.bias
    peers = {"F.conv2d": partial(F.conv2d, x, weight, bias, *layer.window)}
    if packed and dtype == torch.float32:
        stride, padding, dilation, groups = layer.window
        window = padding, stride, dilation, groups
        reordered = torch.ops.mkldnn._reorder_convolution_weight(weight, *window, layer.input_shape)
        peers["oneDNN"] = partial(torch.ops.mkldnn._convolution_pointwise, x, reordered, bias, *window, "none", [], "")
    ours = partial(module, x) if packed else partial(torch.ops.torch_ext.conv2d, x, weight, bias, *layer.window)
    y = ours()
    check_close(y, peers["F.conv2d"]())
    flops, traffic = 2.0 * y.numel() * weight[0].numel(), x.nbytes + y.nbytes + weight.nbytes
    return Contest(peers, ours, flops, traffic, dtype == torch.float64, note=native.latest_algorithm())


def rows() -> Iterator[Row]:
    for group, layers in GROUPS.items():
        for layer in layers:
            yield Row(f"conv {group}", str(layer), partial(contest, layer, True), TARGETS.get(group))
    for group in TARGETS:
        for layer in GROUPS[group]:
            yield Row("conv plain call", str(layer), partial(contest, layer, False), 1.3)
    for group in ("3x3", "dense", "thin"):
        for layer in GROUPS[group][:4]:
            yield Row("conv float64", str(layer), partial(contest, layer, True, torch.float64), 1.0)


def sweep() -> Iterator[Row]:
    for packed in (True, False):
        for layer in random_layers(SWEEP_LAYERS):
            yield Row("sweep packed" if packed else "sweep plain call", str(layer), partial(contest, layer, packed))
