from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

import torch_ext
from benchmarks.layers import GROUPS, Layer
from benchmarks.timing import Contest, Row
from torch_ext._library import native

TARGETS = {False: {"3x3": 1.4, "dense": 0.9, "thin": 1.5}, True: {"3x3": 1.1, "dense": 1.1, "thin": 2.0}}  # by VNNI
INPUT_SCALE, INPUT_ZERO, OUTPUT_ZERO = 0.02, 121, 128


def packed_peer(
    engine: str, x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, layer: Layer, output_scale: float
) -> Callable[[], torch.Tensor]:
    torch.backends.quantized.engine = engine
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    packed = torch.ops.quantized.conv2d_prepack(
        torch._make_per_channel_quantized_tensor(weight, scales.double(), zeros, 0), None, *layer.window
    )
    quantized = torch._make_per_tensor_quantized_tensor(x, INPUT_SCALE, INPUT_ZERO)
    return partial(torch.ops.quantized.conv2d.new, quantized, packed, output_scale, OUTPUT_ZERO)


def contest(layer: Layer) -> Contest:
    x = torch.randint(0, 256, layer.input_shape, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    weight = torch.randint(-128, 128, layer.weight_shape, dtype=torch.int8)
    scales = torch.rand(len(weight)) * 0.005 + 0.005
    real = F.conv2d(x.double() - INPUT_ZERO, weight.double(), None, *layer.window) * INPUT_SCALE * scales.view(-1, 1, 1)
    output_scale = float(real.std()) / 40
    exact = ((real / output_scale).round() + OUTPUT_ZERO).clamp(0, 255)

    def module(zero_point: int) -> Callable[[], torch.Tensor]:
        window = dict(zip(("stride", "padding", "dilation", "groups"), layer.window, strict=True))
        scaling = {"input_scale": INPUT_SCALE, "output_scale": output_scale, "output_zero_point": OUTPUT_ZERO}
        return partial(torch_ext.nn.QuantizedConv(weight, scales, input_zero_point=zero_point, **scaling, **window), x)

    ours = module(INPUT_ZERO)
    if (ours() - exact).abs().max() > 1:
        raise AssertionError("wrong result: an output is off by more than 1")
    engines = [engine for engine in ("fbgemm", "onednn") if engine in torch.backends.quantized.supported_engines]
    peers = {engine: packed_peer(engine, x, weight, scales, layer, output_scale) for engine in engines}
    wrong = [
        f"{name} {((call().int_repr() - exact).abs() > 1).double().mean():.0%} wrong" for name, call in peers.items()
    ]
    note = ", ".join([native.latest_algorithm(), *wrong])
    return Contest(
        peers, ours, bytes=x.nbytes + weight.nbytes + exact.numel(), beside={"zero point 0": module(0)}, note=note
    )


def rows() -> Iterator[Row]:
    for group, target in TARGETS[native.target().endswith(("vnni", "amx"))].items():
        for layer in GROUPS[group]:
            yield Row(f"int8 {group}", str(layer), partial(contest, layer), target)
