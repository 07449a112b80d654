"""Resizing, and shuffles of pixels and channels."""

import math
import operator
from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._fx.nodes import require
from torch_ext._ir import engine
from torch_ext._library import ops

aten = torch.ops.aten
MODES = {
    **{getattr(aten, f"upsample_nearest{dims}d").vec: "nearest" for dims in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{dims}d").vec: "nearest-exact" for dims in (1, 2, 3)},
    **dict.fromkeys(
        [aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec], "linear"
    ),
}
FEWEST_SAMPLED_CHANNELS = 8  # with fewer, PyTorch's vectors of pixels beat our vectors of channels
FACTOR_UNIT = 64  # the engine takes multiples of its inverse


def picks_pixels_by_layout(node: fx.Node) -> bool:
    """PyTorch's kernel for channels-last images differs where such a factor leaves a size as it is, or doubles it."""
    factors: Any = node.kwargs.get("scale_factors") if "upsample_nearest" in str(node.target) else None
    return any(type(each) is float and 1 < each < 3 and 0 < each % 1 < 0.5 for each in factors or ())


def _scaled_size(node: fx.Node, source: fx.Node, dim: int, factor: float) -> fx.Node:
    return nodes.add_number(
        node, math.floor, nodes.add_number(node, operator.mul, nodes.size_of(node, source, dim), factor)
    )


def _has_channels_last(image: fx.Node) -> bool:
    """From one of our layers, or as the model made it, such as from a transformer's tokens."""
    memory = facts(image).memory if isinstance(image, fx.Node) and image.op == "call_function" else None
    return engine.is_channels_last(image) or (memory is not None and memory.order[-1:] == (1,))


def _resize(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    source, size, factors, mode = values["input"], values["output_size"], values["scale_factors"], MODES[node.target]
    is_quantized = nodes.dtype(source) == torch.uint8 and facts(source).quantized  # only the engine takes that
    if not is_quantized:
        engine.require_float(source)
    require(not nodes.among(factors), "its factor depends on a size")
    corners = values.get("align_corners", False)
    has_plain_factors = all((factor * FACTOR_UNIT) % 1 == 0 for factor in factors or ())
    lies_as_ours = is_quantized or _has_channels_last(source) or not engine.is_image(source)
    if (
        has_plain_factors
        and lies_as_ours
        and mode != "nearest-exact"
        and (is_quantized or not picks_pixels_by_layout(node))
    ):
        return engine.add(
            node, "resize", [source], size=size, factor=factors, linear=mode == "linear", align_corners=corners
        )
    require(not is_quantized, "its factor is no multiple of 1/64")
    size = size or [_scaled_size(node, source, dim, factor) for dim, factor in enumerate(factors, 2)]
    result = nodes.add(node, ops.interpolate.default, source, size, factors, mode, corners)
    facts(result).channels_last = engine.is_channels_last(source)
    return result


def _pixel_shuffle(node: fx.Node) -> fx.Node:
    source = nodes.first_input(node)
    engine.require_float(source)
    require(len(nodes.shape(source)) == 4 and engine.is_channels_last(source), "its input comes from no layer of ours")
    return engine.add(node, "pixel_shuffle", [source], size=node.kwargs["upscale_factor"])


def concatenated(node: Any) -> list[Any]:
    """The inputs of an `affine` node that does nothing but join them."""
    if engine.kind(node) != "affine" or node.kwargs.keys() - {"inputs", "axis", "qparams", "output_qparams"}:
        return []
    inputs = list(node.kwargs["inputs"])
    return inputs if len(node.kwargs.get("qparams", ())) == len(inputs) * ("output_qparams" in node.kwargs) else []


def _channel_shuffle(node: fx.Node) -> fx.Node | None:
    """ShuffleNet's, of two joined halves."""
    swapped = nodes.first_input(node)
    if not nodes.calls(swapped, aten.transpose.int) or {swapped.kwargs["dim0"], swapped.kwargs["dim1"]} != {1, 2}:
        return None
    grouped = nodes.first_input(swapped)
    cat: Any = nodes.first_input(grouped) if nodes.calls(grouped, aten.reshape.default) else None
    halves = concatenated(cat)
    if len(halves) != 2 or nodes.shape(halves[0]) != nodes.shape(halves[1]) or nodes.shape(node) != nodes.shape(cat):
        return None
    batch, *others = nodes.shape(halves[0])
    if nodes.shape(grouped) != (batch, 2, *others):
        return None
    if "qparams" in cat.kwargs:  # the engine drops a conversion between equal ones
        halves = [
            engine.add(
                node,
                "affine",
                [half],
                nodes.shape(half),
                axis=1,
                qparams=[own],
                output_qparams=cat.kwargs["output_qparams"],
            )
            for half, own in zip(halves, cat.kwargs["qparams"], strict=True)
        ]
    shuffled = engine.add(node, "interleave", halves)
    facts(shuffled).label, facts(shuffled).fused = "interleave_channels", ("cat",)
    return shuffled


def _grid_sample(node: fx.Node) -> fx.Node:
    source, grid, mode, padding, corners = nodes.arguments(node).values()
    engine.require_float(source, grid)
    require(len(nodes.shape(node)) == 4 and mode == 0 and padding < 2, "it is 3-D, not bilinear, or reflects")
    require(nodes.has_fixed_size(source, 1) and nodes.shape(node)[1] >= FEWEST_SAMPLED_CHANNELS, "it has few channels")
    padding_mode = ("zeros", "border")[padding]
    return engine.add(node, "grid_sample", [source, grid], padding_mode=padding_mode, align_corners=corners)


PATTERNS: nodes.Rules = {aten.reshape.default: _channel_shuffle}
RULES: nodes.Rules = {
    **dict.fromkeys(MODES, _resize),
    aten.pixel_shuffle.default: _pixel_shuffle,
    aten.grid_sampler.default: _grid_sample,
}
