"""Folds per-channel arithmetic into the weights of the layer before it, or else into one `affine` node.

Each of our layers ends in the same three stages: a per-channel scale and shift, a residual, an activation. A node joins
a layer if that layer has not yet used a later stage.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._fx.nodes import Unsupported, require
from torch_ext._ir import engine
from torch_ext._lowering.activations import ADD, ARITHMETIC, COMMON, DIV, MUL, activation_of
from torch_ext._lowering.elementwise import CASTS
from torch_ext._passes.glue import NO_NEIGHBOUR
from torch_ext._passes.simplify import drop_cast

aten = torch.ops.aten
OPEN_ENDED = ("conv", "transposed_conv", "affine", "linear")
PADS = (aten.pad.default, aten.constant_pad_nd.default)
# ATen operators that give a channels-last result for a channels-last input, beside the pointwise ones.
KEEP_LAYOUT = (
    *(aten.upsample_nearest2d, aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten.adaptive_avg_pool2d),
    *(aten.pad, aten.constant_pad_nd, aten.group_norm, aten.prelu, aten.slice, aten.chunk, aten.split),
    *(aten.split_with_sizes, aten.cat, aten.pixel_shuffle, aten.batch_norm, aten.fake_quantize_per_tensor_affine),
    *(activation.overloadpacket for activation in COMMON),
)


@dataclass
class Affine:
    scale: Tensor | None = None  # float64, one element or one for each channel
    shift: Tensor | None = None


def _is_channels_last(node: Any) -> bool:
    return isinstance(node, fx.Node) and facts(node).channels_last


def _note_layout(node: fx.Node) -> None:
    keeps = node.target is operator.getitem or nodes.packet(node) in KEEP_LAYOUT
    keeps = keeps or nodes.has_tag(node, torch.Tag.pointwise)
    keeps = keeps or (node.target in CASTS and nodes.dtype(node) == nodes.dtype(nodes.first_input(node)))
    is_image = nodes.is_ours(node) and len(nodes.shape(node)) == 4 and engine.kind(node) != "linear"
    facts(node).channels_last = is_image or (keeps and any(map(_is_channels_last, node.all_input_nodes)))


def _channel_dim(node: fx.Node) -> int:
    return (
        1
        if len(nodes.shape(node)) == 4 and nodes.has_sure_rank(node) and engine.kind(node) != "linear"
        else len(nodes.shape(node)) - 1
    )


def _per_channel(value: Any, like: fx.Node) -> Tensor:
    """A constant as one value for each channel of `like`."""
    require(
        isinstance(value, Tensor | int | float) and not isinstance(value, bool), "its operand is no constant number"
    )
    require(getattr(value, "layout", torch.strided) == torch.strided, "its constant is sparse")
    constant = torch.as_tensor(value, dtype=torch.float64)
    if constant.dim() > 1:
        nodes.require_sure_rank(like)
    sizes = (1,) * (len(nodes.shape(like)) - constant.dim()) + tuple(constant.shape)
    require(constant.isfinite().all(), "its constant is not finite")
    require(
        all(size == 1 for dim, size in enumerate(sizes) if dim != _channel_dim(like)),
        "its constant varies along more than the channels",
    )
    return constant.flatten()


def _open_layer(source: Any, node: fx.Node) -> bool:
    """True if `source` is one of our layers, has no activation yet, and only `node` reads its values."""
    if engine.kind(source) not in OPEN_ENDED or nodes.dtype(source) != nodes.dtype(node):
        return False
    return nodes.readers(source) == [node] and "activation" not in source.kwargs


def _new_affine(node: fx.Node, *sources: Any) -> fx.Node:
    """One with no stage used, where the data is channels-last already."""
    require(all(isinstance(source, fx.Node) for source in sources), "one of its inputs is a constant")
    for each in (node, *sources):
        nodes.require_dtype(each, torch.float32)
        nodes.require_sure_rank(each)
        require(len(nodes.shape(each)) == 4, NO_NEIGHBOUR)
    require(any(map(_is_channels_last, sources)), NO_NEIGHBOUR)
    return engine.add(node, "affine", list(sources), axis=1)


def _fuse_affine(node: fx.Node, source: fx.Node, affine: Affine) -> fx.Node:
    channels = nodes.shape(source)[_channel_dim(source)] if nodes.shape(source) else None
    require(channels is not None and nodes.is_fixed(channels), NO_NEIGHBOUR)
    joins = _open_layer(source, node) and not source.kwargs.keys() & {"residual", "gate"}
    layer = source if joins else _new_affine(node, source)
    ones = torch.ones(int(channels), dtype=torch.float64)  # type: ignore[arg-type]
    scale = ones if affine.scale is None else ones * affine.scale
    values = nodes.arguments(layer)
    # A 16-bit weight would have to be rounded again, so its scale stays in the epilogue.
    factor = "weight" if "weight" in values and values["weight"].dtype not in nodes.NARROW else "scale"
    shift = values.get("bias", 0) * scale + (0 if affine.shift is None else affine.shift)
    old, is_transposed = values.get(factor, ones), engine.kind(layer) == "transposed_conv" and factor == "weight"
    scaled = old * (scale.view(1, -1, 1, 1) if is_transposed else scale.view(-1, *[1] * (old.dim() - 1)))
    scaled, shift = scaled.to(nodes.dtype(node)), shift.to(nodes.dtype(node))
    require(scaled.isfinite().all() and shift.isfinite().all(), "folding it would leave a weight that is not finite")
    return engine.extended(layer, node, **{factor: scaled, "bias": shift})


def _fuse_batch_norm(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    source = values["input"]
    require(not values["training"], "it takes its statistics from the batch")
    require(node.all_input_nodes == [source], "its parameters are computed in each call")
    require(_channel_dim(source) == 1, NO_NEIGHBOUR)
    scale = (values["running_var"].double() + values["eps"]).rsqrt()
    scale = scale if values["weight"] is None else scale * values["weight"]
    shift = -values["running_mean"] * scale
    return _fuse_affine(node, source, Affine(scale, shift if values["bias"] is None else shift + values["bias"]))


def _fuse_constant(node: fx.Node, source: Any, other: Any) -> fx.Node:
    if node.target in (ADD, MUL) and not isinstance(source, fx.Node):
        source, other = other, source
    require(isinstance(source, fx.Node), "its first operand is a constant")
    require(nodes.shape(source) == nodes.shape(node), "its constant widens the result")
    constant = _per_channel(other, source)
    if node.target in (MUL, DIV):
        return _fuse_affine(node, source, Affine(scale=constant if node.target is MUL else 1 / constant))
    return _fuse_affine(node, source, Affine(shift=constant if node.target is ADD else -constant))


def _fuse_activation(node: fx.Node) -> fx.Node:
    source, activation = nodes.first_input(node), activation_of(node)
    if activation[0] not in ("relu", "clamp", "leaky_relu"):
        nodes.require_dtype(node, torch.float32)
    layer = source if _open_layer(source, node) else _new_affine(node, source)
    return engine.extended(layer, node, activation=activation)


def _fuse_residual(node: fx.Node, a: fx.Node, b: fx.Node) -> fx.Node:
    require(a is not b, "it adds a value to itself")
    require(nodes.shape(a) == nodes.shape(b) == nodes.shape(node), "it broadcasts")
    require(nodes.dtype(a) == nodes.dtype(b), "its operands differ in dtype")
    nodes.require_sure_rank(a, b)
    for source, other in sorted([(a, b), (b, a)], key=lambda pair: pair[0] < pair[1]):
        if _open_layer(source, node) and engine.kind(source) != "transposed_conv" and "residual" not in source.kwargs:
            if source > other:
                return engine.extended(source, node, residual=other)
            if len(source.users) == 1:  # nothing reads its size, so it can wait for the residual
                node.prepend(source)
                return engine.extended(source, node, residual=other)
    first, second = (a, b) if _is_channels_last(a) else (b, a)
    return engine.extended(_new_affine(node, first), node, residual=second)


def _fuse_gate(node: fx.Node, a: fx.Node, b: fx.Node) -> fx.Node:
    """Squeeze-and-excite: an image times one gate for each of its channels."""
    nodes.require_sure_rank(a, b)
    for image, gate in ((a, b), (b, a)):
        is_gate = nodes.shape(gate) == (*nodes.shape(node)[:2], 1, 1) and nodes.dtype(gate) == torch.float32
        if is_gate and nodes.shape(image) == nodes.shape(node) and _is_channels_last(image):
            return engine.extended(_new_affine(node, image), node, gate=gate)
    raise Unsupported("it multiplies two tensors, and neither is a gate for the channels of a layer")


def _fuse_arithmetic(node: fx.Node) -> fx.Node:
    a, b = node.kwargs["self"], node.kwargs["other"]
    require(node.kwargs.get("alpha", 1) == 1, "it scales its operand")
    if not isinstance(a, fx.Node) or not isinstance(b, fx.Node):
        return _fuse_constant(node, a, b)
    require(node.target in (ADD, MUL), "we have no kernel for it")
    return _fuse_residual(node, a, b) if node.target is ADD else _fuse_gate(node, a, b)


def _fuse_concatenation(node: fx.Node) -> fx.Node:
    sources: Any = node.kwargs["tensors"]
    require(node.kwargs["dim"] in (1, -3), "it joins along another dimension than the channels")
    if len(sources) == 1 and nodes.is_ours(sources[0]):
        return sources[0]
    return engine.extended(_new_affine(node, *sources), node)


def _fold_padding(conv: fx.Node) -> None:
    pad: Any = engine.source(conv)
    if not nodes.calls(pad, *PADS):
        return
    sides = [*pad.kwargs["pad"], 0, 0]
    is_zero = pad.kwargs.get("mode", "constant") == "constant" and pad.kwargs["value"] in (None, 0)
    if not (is_zero and all(isinstance(side, int) and side >= 0 for side in sides) and not any(sides[4:])):
        return
    left, right, top, bottom = [*sides, 0, 0][:4]
    own: Any = conv.kwargs["padding"]
    padding = [a + b for a, b in zip(own, (top, left, bottom, right), strict=True)]
    engine.extended(conv, pad, inputs=[nodes.first_input(pad)], padding=padding)


def _as_silu(node: fx.Node) -> fx.Node | None:
    for x, gate in (tuple(node.kwargs.values()), tuple(node.kwargs.values())[::-1]):
        if nodes.calls(gate, aten.sigmoid.default) and nodes.first_input(gate) is x:  # type: ignore[arg-type]
            return nodes.add(node, aten.silu.default, x) if nodes.dtype(x) == nodes.dtype(node) else None
    return None


PATTERNS: nodes.Rules = {MUL: _as_silu}
RULES: nodes.Rules = {
    engine.Operator("conv"): _fold_padding,
    aten.cat.default: _fuse_concatenation,
    aten.batch_norm.default: _fuse_batch_norm,
    **dict.fromkeys(COMMON, _fuse_activation),
    **dict.fromkeys(ARITHMETIC, _fuse_arithmetic),
    **dict.fromkeys(CASTS, drop_cast),  # once its argument is one of our layers, whose dtype is sure
}


def fuse(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        _note_layout(node)
        if node.target in RULES:
            nodes.apply(RULES[node.target], node)
    nodes.remove_unused(graph)
