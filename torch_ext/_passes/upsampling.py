"""Takes nearest-neighbour upsampling into the convolution that reads it, as decoders and upscalers have them.

Adjacent taps then meet the same pixel, so their weights can be added first. The two layers become one transposed
convolution, in which a 3x3 filter has 4 taps for each output.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine

aten = torch.ops.aten
NEAREST = (aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec)
FEWEST_PIXELS = 256  # of the result. With fewer, reading the larger filter takes more time than its multiplies save.


def _transposed_filter(weight: Tensor) -> Tensor:
    down = F.pad(weight.double(), (0, 0, 1, 0)) + F.pad(weight.double(), (0, 0, 0, 1))
    return (F.pad(down, (1, 0)) + F.pad(down, (0, 1))).flip(2, 3).transpose(0, 1).float().contiguous()


def _fold_upsampling(conv: fx.Node) -> fx.Node | None:
    upsampled: Any = engine.source(conv)
    fields = dict(nodes.arguments(conv))
    if not nodes.calls(upsampled, *NEAREST) or list(upsampled.users) != [conv]:
        return None
    source, weight, sides = nodes.first_input(upsampled), fields["weight"], fields["padding"]
    is_plain = {fields["groups"], *fields["stride"], *fields["dilation"]} == {1} and sides[:2] == sides[2:]
    is_large = facts(conv).elements >= FEWEST_PIXELS * len(weight) and min(weight.shape[2:]) > 1
    is_float = isinstance(source, fx.Node) and engine.is_float(source) and weight.dtype == torch.float32
    if upsampled.kwargs["scale_factors"] != [2, 2] or not (is_plain and is_large and is_float):
        return None
    padding = [taps - 1 - side for taps, side in zip(weight.shape[2:], sides, strict=False)]
    if min(padding) < 0 or not (transposed := _transposed_filter(weight)).isfinite().all():
        return None
    fields |= {"weight": transposed, "stride": [2, 2], "padding": padding * 2, "output_padding": [0, 0]}
    del fields["inputs"]
    layer = engine.add(conv, "transposed_conv", [source], **fields)
    facts(layer).fused = (*facts(conv).fused, nodes.label(upsampled))
    return layer


RULES: nodes.Rules = {engine.Operator("conv"): _fold_upsampling}
