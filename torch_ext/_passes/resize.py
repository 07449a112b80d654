"""Puts resizing and pixel shuffle on our kernels."""

import math
import operator
from typing import Any

import torch
from torch import fx

from torch_ext._library import ops
from torch_ext._passes import nodes, steps, views
from torch_ext._passes.isolate import is_contiguous, picks_pixels_by_layout
from torch_ext._passes.nodes import require

aten = torch.ops.aten
MODES = {
    **{getattr(aten, f"upsample_nearest{dims}d").vec: "nearest" for dims in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{dims}d").vec: "nearest-exact" for dims in (1, 2, 3)},
    **dict.fromkeys(
        [aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec], "linear"
    ),
}
FACTOR_UNIT = 64  # the engine takes multiples of its inverse


def _scaled_size(node: fx.Node, source: fx.Node, dim: int, factor: float) -> fx.Node:
    size = steps.add_helper(node, aten.sym_size.int, source, dim)
    return steps.add_helper(node, math.floor, steps.add_helper(node, operator.mul, size, factor))


def _resize(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    source, size, factors, mode = values["input"], values["output_size"], values["scale_factors"], MODES[node.target]
    # Only the engine takes bytes, and only those of a quantized layer.
    is_quantized = nodes.dtype(source) == torch.uint8 and source.meta.get("quantized")
    if not is_quantized:
        steps.require_float(source)
    require(not nodes.among(factors), "its factor depends on a size")
    corners = values.get("align_corners", False)
    is_fixed = not nodes.among(size) and all((factor * FACTOR_UNIT) % 1 == 0 for factor in factors or ())
    # An enlarged image that is returned had better be transposed while it is small.
    keeps_layout = picks_pixels_by_layout(node) and not is_quantized
    is_returned = all(map(is_contiguous, nodes.readers(node))) and not keeps_layout
    if is_fixed and mode != "nearest-exact" and not is_returned and not keeps_layout:
        fields = {"size": size, "factor": factors, "linear": mode == "linear", "align_corners": corners}
        if steps.is_channels_last(source):
            return steps.add_step(node, "resize", [source], **fields)
        if views.is_signal(source):
            fields |= {name: [1, *fields[name]] for name in ("size", "factor") if fields[name]}
            sizes = (*nodes.shape(node)[:2], 1, nodes.shape(node)[2])
            image = steps.add_step(node, "resize", [nodes.first_input(source)], sizes, **fields)
            return nodes.add(node, aten.squeeze.dim, image, 2)
    require(not is_quantized, "its size is not fixed, or its input comes from no layer of ours")
    size = size or [_scaled_size(node, source, dim, factor) for dim, factor in enumerate(factors, 2)]
    if is_returned:
        source = steps.add_helper(node, aten.contiguous.default, source, sizes=nodes.shape(source))
    result = steps.add_helper(
        node, ops.interpolate.default, source, size, factors, mode, corners, sizes=nodes.shape(node)
    )
    result.meta["channels_last"] = steps.is_channels_last(source)
    return result


def _pixel_shuffle(node: fx.Node) -> fx.Node:
    source = nodes.first_input(node)
    steps.require_float(source)
    require(len(nodes.shape(source)) == 4 and steps.is_channels_last(source), "its input comes from no layer of ours")
    return steps.add_step(node, "pixel_shuffle", [source], size=node.kwargs["upscale_factor"])


RULES: dict[Any, nodes.Rule] = {**dict.fromkeys(MODES, _resize), aten.pixel_shuffle.default: _pixel_shuffle}
