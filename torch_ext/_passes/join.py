"""Joins or swaps neighbouring float32 layers, where that spares a large tensor or a copy.

It comes last, and works on a copy: quantization and the names of buffers go by the single layers.
"""

from typing import Any

import torch
from torch import fx

from torch_ext._library import ops
from torch_ext._passes import nodes
from torch_ext._passes.activations import ACTIVATION_ARGUMENTS

aten = torch.ops.aten
LARGEST_PAIRED_GROUP = 8  # channels; larger groups seldom take the depthwise kernel


def _is_plain_conv(node: Any) -> bool:
    return (
        nodes.packet(node) is ops.fused_conv2d
        and nodes.dtype(node) == torch.float32
        and node.kwargs["residual"] is None
    )


def _only_feeds(source: Any, node: fx.Node) -> bool:
    return list(source.users) == [node]


def _steps(conv: fx.Node) -> tuple[str, ...]:
    return conv.meta.get("layer") or "conv", *conv.meta.get("fused", ())


def _pair(second: fx.Node) -> fx.Node | None:
    """A dense convolution, and a depthwise one after it."""
    values: Any = second.kwargs
    first = values["input"]
    if not (_is_plain_conv(second) and _is_plain_conv(first) and _only_feeds(first, second)):
        return None
    outputs, inputs = values["weight"].shape[:2]
    if first.kwargs["groups"] != 1 or outputs != inputs * values["groups"] or values["groups"] == 1:
        return None
    if inputs > LARGEST_PAIRED_GROUP:
        return None
    renamed = {f"second_{name}": value for name, value in values.items()}
    pair = nodes.add(second, ops.fused_conv2d_pair.default, **first.kwargs, **renamed)
    pair.meta |= {"layer": first.meta.get("layer"), "fused": (*first.meta.get("fused", ()), *_steps(second))}
    return pair


def _concatenated(node: Any) -> list[Any]:
    """The inputs of a pass that does nothing but join them."""
    if nodes.packet(node) is not ops.fused_elementwise or node.kwargs["activation"] != "none":
        return []
    terms = ("ranges", "scale", "shift", "residual", "output_range")
    return list(node.kwargs["inputs"]) if all(node.kwargs[term] is None for term in terms) else []


def _concat(node: fx.Node) -> fx.Node | None:
    """Convolutions that write their results side by side."""
    convs = _concatenated(node)
    if len(set(convs)) < max(2, len(convs)) or not all(
        _is_plain_conv(each) and _only_feeds(each, node) for each in convs
    ):
        return None
    activations = {tuple(conv.kwargs[name] for name in ACTIVATION_ARGUMENTS) for conv in convs}
    if len(activations) > 1 or any(conv.kwargs["bias"] is None for conv in convs):
        return None
    tensors = [[conv.kwargs[name] for conv in convs] for name in ("input", "weight", "bias")]
    windows = []
    for conv in convs:
        for name, count in (("stride", 2), ("padding", 4), ("dilation", 2)):
            windows += list(conv.kwargs[name]) * (count // len(conv.kwargs[name]))
        windows.append(conv.kwargs["groups"])
    concat = nodes.add(node, ops.fused_conv2d_concat.default, *tensors, windows, *activations.pop())
    concat.meta["fused"] = tuple(step for conv in convs for step in _steps(conv))
    return concat


def _shuffle(node: fx.Node) -> fx.Node | None:
    """ShuffleNet's channel shuffle of two joined halves."""
    swapped = nodes.first_input(node)
    if not nodes.calls(swapped, aten.transpose.int) or {swapped.kwargs["dim0"], swapped.kwargs["dim1"]} != {1, 2}:
        return None
    grouped = nodes.first_input(swapped)
    cat: Any = nodes.first_input(grouped) if nodes.calls(grouped, aten.reshape.default) else None
    halves = _concatenated(cat)
    if len(halves) != 2 or nodes.shape(halves[0]) != nodes.shape(halves[1]) or nodes.shape(node) != nodes.shape(cat):
        return None
    batch, *others = nodes.shape(halves[0])
    if nodes.shape(grouped) != (batch, 2, *others):
        return None
    shuffled = nodes.add(node, ops.interleave_channels.default, *halves)
    for reader in list(cat.users):  # they would keep the concatenation alive
        if nodes.packet(reader) is aten.sym_size and reader.kwargs["dim"] in (0, 2, 3):
            reader.replace_input_with(cat, halves[0])
    shuffled.meta["fused"] = ("cat",)
    return shuffled


def _pool_first(pool: fx.Node) -> fx.Node | None:
    """An average and a 1x1 convolution commute, and the convolution has less to do after it. DenseNet has these."""
    conv = nodes.first_input(pool)
    if not (_is_plain_conv(conv) and _only_feeds(conv, pool)) or conv.kwargs["activation"] != "none":
        return None
    window: Any = pool.kwargs
    weight, stride, padding = (conv.kwargs[name] for name in ("weight", "stride", "padding"))
    is_pointwise = weight.shape[2:] == (1, 1) and set(stride) == {1} and not any(padding)
    if not is_pointwise or any(window["padding"]) or set(window["stride"]) == {1}:
        return None
    pooled = nodes.add(pool, pool.target, **{**pool.kwargs, "input": conv.kwargs["input"]}, sizes=())
    moved = nodes.add(pool, conv.target, **{**conv.kwargs, "input": pooled})
    moved.meta = {**conv.meta, "shape": nodes.shape(pool)}
    return moved


# A shuffle spares more than a joint concatenation does, so it has the first pick.
RULES = [
    (aten.reshape.default, _shuffle),
    (ops.avg_pool2d.default, _pool_first),
    (ops.fused_conv2d.default, _pair),
    (ops.fused_elementwise.default, _concat),
]


def joined(graph: fx.Graph) -> fx.Graph:
    result = nodes.copy_of(graph)
    for target, rule in RULES:
        nodes.apply_rules(result, {target: rule})
    return result
