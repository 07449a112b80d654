"""Fuses elementwise work into the layer before it, or else into one elementwise pass.

Each of our layers ends in the same three stages: a per-channel scale and shift, a residual, an
activation. A step joins a layer if that layer has not yet used a later stage.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._graph import nodes
from torch_ext._library import ops

aten = torch.ops.aten
WEIGHTED = (ops.fused_conv2d, ops.fused_linear, ops.fused_conv_transpose2d)
BATCH_NORMS = (aten.batch_norm, aten._native_batch_norm_legit_no_training)
# ATen operators that give a channels-last result for a channels-last input, beside the pointwise ones.
KEEP_LAYOUT = (
    *(aten.upsample_nearest2d, aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten.adaptive_avg_pool2d),
    *(aten.pad, aten.constant_pad_nd, aten.group_norm, aten.prelu, aten.slice, aten.chunk, aten.split),
    *(aten.split_with_sizes, aten.cat, aten.pixel_shuffle, *BATCH_NORMS, *nodes.ACTIVATIONS),
)


@dataclass
class Affine:
    scale: Tensor | None = None  # float64, one element or one for each channel
    shift: Tensor | None = None


def _is_channels_last(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.meta.get("channels_last", False)


def _note_layout(node: fx.Node) -> None:
    keeps = node.target is operator.getitem or nodes.packet(node) in KEEP_LAYOUT
    keeps = keeps or torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_image = nodes.is_ours(node) and len(nodes.shape(node)) == 4
    node.meta["channels_last"] = is_image or (keeps and any(map(_is_channels_last, node.all_input_nodes)))


def _channel_dim(node: fx.Node) -> int:
    return 1 if len(nodes.shape(node)) == 4 else len(nodes.shape(node)) - 1


def _per_channel(value: Any, like: fx.Node) -> Tensor | None:
    """A constant as one value for each channel of `like`, or None if it varies along anything else."""
    if isinstance(value, bool) or not isinstance(value, Tensor | int | float):
        return None
    constant = torch.as_tensor(value, dtype=torch.float64)
    sizes = (1,) * (len(nodes.shape(like)) - constant.dim()) + tuple(constant.shape)
    if not constant.isfinite().all() or any(size != 1 for dim, size in enumerate(sizes) if dim != _channel_dim(like)):
        return None
    return constant.flatten()


def _batch_norm(node: fx.Node) -> Affine | None:
    values: Any = node.kwargs
    if values.get("training") or len(node.all_input_nodes) > 1 or _channel_dim(nodes.first_input(node)) != 1:
        return None
    scale = (values["running_var"].double() + values["eps"]).rsqrt()
    scale = scale if values["weight"] is None else scale * values["weight"]
    shift = -values["running_mean"] * scale
    return (
        Affine(scale, shift if values["bias"] is None else shift + values["bias"]) if scale.isfinite().all() else None
    )


def _arithmetic(node: fx.Node) -> tuple[fx.Node, Affine] | None:
    kind = nodes.packet(node)
    source, other = list(node.kwargs.values())[:2]
    if kind in (aten.add, aten.mul) and not isinstance(source, fx.Node):
        source, other = other, source
    if not isinstance(source, fx.Node) or node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("rounding_mode"):
        return None
    constant = _per_channel(other, source) if nodes.shape(source) == nodes.shape(node) else None
    if constant is None or (kind is aten.div and not constant.all()):
        return None
    if kind in (aten.mul, aten.div):
        return source, Affine(scale=constant if kind is aten.mul else 1 / constant)
    return source, Affine(shift=constant if kind is aten.add else -constant)


def _open_layer(source: Any, node: fx.Node) -> bool:
    """True if `source` is one of our layers, has no activation yet, and only `node` reads its values."""
    if nodes.packet(source) not in (*WEIGHTED, ops.fused_elementwise) or nodes.dtype(source) != nodes.dtype(node):
        return False
    readers = [user for user in source.users if nodes.packet(user) is not aten.sym_size]
    return readers == [node] and source.kwargs["activation"] == "none"


def _new_pass(node: fx.Node, *sources: Any) -> fx.Node | None:
    """An elementwise pass with no stage used, where the data is channels-last already."""
    if len(nodes.shape(node)) != 4 or not any(map(_is_channels_last, sources)):
        return None
    if any(nodes.dtype(each) != torch.float32 or len(nodes.shape(each)) != 4 for each in (node, *sources)):
        return None
    layer = nodes.add(node, ops.fused_elementwise.default, list(sources), None, None, None, None)
    layer.meta["fused"] = ()
    return layer


def _layer_for(node: fx.Node, source: Any, can_join: bool = True) -> fx.Node | None:
    return source if can_join and _open_layer(source, node) else _new_pass(node, source)


def _absorb(layer: fx.Node, node: fx.Node, name: str, **changes: Any) -> None:
    nodes.update(layer, **changes)
    layer.meta["fused"] = (*layer.meta.get("fused", ()), name)
    layer.meta["channels_last"] = len(nodes.shape(layer)) == 4
    nodes.replace(node, layer)


def _fuse_affine(node: fx.Node, source: Any, affine: Affine, name: str) -> None:
    channels = nodes.shape(source)[_channel_dim(source)] if nodes.shape(source) else None
    if not getattr(channels, "is_Integer", isinstance(channels, int)):
        return
    fixed_terms = not any(isinstance(source.kwargs.get(term), fx.Node) for term in ("weight", "bias", "scale"))
    layer = _layer_for(node, source, fixed_terms and source.kwargs.get("residual") is None)
    if layer is None:
        return
    ones = torch.ones(int(channels), dtype=torch.float64)  # type: ignore[arg-type]
    scale = ones if affine.scale is None else ones * affine.scale
    values: Any = layer.kwargs
    factor, term = ("scale", "shift") if "scale" in values else ("weight", "bias")
    shift = (0 if values[term] is None else values[term]) * scale + (0 if affine.shift is None else affine.shift)
    old = ones if values[factor] is None else values[factor]
    if nodes.packet(layer) is ops.fused_conv_transpose2d:
        scaled = old * scale.view(1, -1, 1, 1)
    else:
        scaled = old * scale.view(-1, *[1] * (old.dim() - 1))
    dtype = nodes.dtype(node)
    _absorb(layer, node, name, **{factor: scaled.to(dtype), term: shift.to(dtype)})


def _fuse_activation(node: fx.Node) -> None:
    name, low, high = nodes.ACTIVATIONS[nodes.packet(node)](node.kwargs)
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in (low, high)):
        return
    if nodes.dtype(node) != torch.float32 and name not in ("relu", "clamp", "leaky_relu"):
        return
    if (layer := _layer_for(node, nodes.first_input(node))) is not None:
        _absorb(layer, node, nodes.packet(node).__name__, activation=name, low=float(low), high=float(high))


def _fuse_residual(node: fx.Node, a: fx.Node, b: fx.Node) -> None:
    if a is b or not nodes.shape(a) == nodes.shape(b) == nodes.shape(node) or nodes.dtype(a) != nodes.dtype(b):
        return
    for source, other in sorted([(a, b), (b, a)], key=lambda pair: pair[0] < pair[1]):
        if _open_layer(source, node) and source.kwargs.get("residual", "absent") is None:
            if source > other:
                return _absorb(source, node, "add", residual=other)
            if len(source.users) == 1:  # nothing reads its size, so it can wait for the residual
                node.prepend(source)
                return _absorb(source, node, "add", residual=other)
    first, second = (a, b) if _is_channels_last(a) else (b, a)
    if (layer := _new_pass(node, first)) is not None:
        _absorb(layer, node, "add", residual=second)


def _fuse_product(node: fx.Node, a: fx.Node, b: fx.Node) -> None:
    """Squeeze-and-excite: an image times one gate for each of its channels."""
    for image, gate in ((a, b), (b, a)):
        is_gate = nodes.shape(gate) == (*nodes.shape(node)[:2], 1, 1) and nodes.dtype(gate) == torch.float32
        if is_gate and nodes.shape(image) == nodes.shape(node) and (layer := _new_pass(node, image)) is not None:
            return _absorb(layer, node, "mul", scale=gate)


def _fuse_concatenation(node: fx.Node) -> None:
    sources: Any = node.kwargs["tensors"]
    if node.kwargs["dim"] not in (1, -3):
        return
    if len(sources) == 1 and isinstance(sources[0], fx.Node) and nodes.is_ours(sources[0]):
        nodes.replace(node, sources[0])
    elif (layer := _new_pass(node, *sources)) is not None:
        _absorb(layer, node, "cat")


def _fold_padding(conv: fx.Node) -> None:
    pad: Any = conv.kwargs["input"]
    if nodes.packet(pad) not in (aten.pad, aten.constant_pad_nd):
        return
    sides = [*pad.kwargs["pad"], 0, 0]
    is_zero = pad.kwargs.get("mode", "constant") == "constant" and pad.kwargs["value"] in (None, 0)
    if is_zero and all(isinstance(side, int) and side >= 0 for side in sides) and not any(sides[4:]):
        left, right, top, bottom = sides[:4]
        own: Any = conv.kwargs["padding"]
        own = list(own) * (4 // len(own))
        nodes.update(
            conv,
            input=nodes.first_input(pad),
            padding=[a + b for a, b in zip(own, (top, left, bottom, right), strict=True)],
        )
        conv.meta["fused"] = (*conv.meta.get("fused", ()), "pad")


def _spell_out(graph: fx.Graph) -> None:
    """Rewrites the other spellings of SiLU and batch norm."""
    for node in list(graph.nodes):
        if nodes.packet(node) is aten.mul:
            for x, gate in (tuple(node.kwargs.values()), tuple(node.kwargs.values())[::-1]):
                if nodes.packet(gate) is aten.sigmoid and nodes.first_input(gate) is x:  # type: ignore[arg-type]
                    nodes.replace(node, nodes.add(node, aten.silu.default, x))
                    break
        elif node.target is operator.getitem and nodes.packet(node.args[0]) is BATCH_NORMS[1] and node.args[1] == 0:
            values = node.all_input_nodes[0].kwargs
            nodes.replace(node, nodes.add(node, aten.batch_norm.default, **values, training=False, cudnn_enabled=False))
    nodes.remove_unused(graph)


def fuse(graph: fx.Graph) -> None:
    _spell_out(graph)
    for node in list(graph.nodes):
        _note_layout(node)
        kind = nodes.packet(node)
        if kind is ops.fused_conv2d:
            _fold_padding(node)
        elif kind in nodes.ACTIVATIONS:
            _fuse_activation(node)
        elif kind is aten.cat:
            _fuse_concatenation(node)
        elif kind is aten.batch_norm and (affine := _batch_norm(node)):
            _fuse_affine(node, nodes.first_input(node), affine, "batch_norm")
        elif kind in (aten.add, aten.sub, aten.mul, aten.div) and nodes.shape(node):
            a, b = list(node.kwargs.values())[:2]
            if step := _arithmetic(node):
                _fuse_affine(node, *step, kind.__name__)
            elif isinstance(a, fx.Node) and isinstance(b, fx.Node) and node.kwargs.get("alpha", 1) == 1:
                if kind is aten.add:
                    _fuse_residual(node, a, b)
                elif kind is aten.mul:
                    _fuse_product(node, a, b)
    nodes.remove_unused(graph)
