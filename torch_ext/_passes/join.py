"""The late passes. They join, swap or respell nodes, and take the layers that neither fold weights nor run in int8.

They come last, and work on a copy: quantization and the names of buffers go by the graph before them. So they may
make no new constant, and what a state_dict holds does not change when one of them learns more.
"""

import operator
from typing import Any

import torch
from torch import fx

from torch_ext._library import ops
from torch_ext._passes import (
    attention,
    epilogues,
    gathers,
    heads,
    matmuls,
    nodes,
    norms,
    recurrent,
    resize,
    views,
    volumes,
)
from torch_ext._passes.steps import add_step, channel_dim, is_float

aten = torch.ops.aten
SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)


def _is_plain_conv(node: Any) -> bool:
    return (
        nodes.packet(node) is ops.fused_conv2d
        and nodes.dtype(node) == torch.float32
        and node.kwargs["residual"] is None
    )


def _only_feeds(source: Any, node: fx.Node) -> bool:
    return list(source.users) == [node]


def concatenated(node: Any) -> list[Any]:
    """The inputs of a pass that does nothing but join them."""
    if nodes.packet(node) is not ops.fused_elementwise or node.kwargs["activation"] != "none":
        return []
    values = node.kwargs
    is_uniform = len(values["ranges"] or ()) == (0 if values["output_range"] is None else len(values["inputs"]))
    is_plain = all(values[term] is None for term in ("scale", "shift", "residual"))
    return list(values["inputs"]) if is_uniform and is_plain else []


def _shuffle(node: fx.Node) -> fx.Node | None:
    """ShuffleNet's channel shuffle of two joined halves."""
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
    if cat.kwargs["ranges"]:  # the engine drops a pass between equal ranges
        output = {"output_range": cat.kwargs["output_range"]}
        pairs = zip(halves, cat.kwargs["ranges"], strict=True)
        parts = [add_step(node, "pass", [half], nodes.shape(half), ranges=own, **output) for half, own in pairs]
        shuffled = add_step(node, "interleave", parts)
    else:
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


def _as_flatten(node: fx.Node) -> fx.Node | None:
    """Between an image and rows, which the engine can do without the sizes that a reshape takes."""
    source = nodes.first_input(node)
    before, after = nodes.shape(source), nodes.shape(node)
    if not nodes.has_sure_rank(source) or before[:1] != after[:1]:
        return None
    if len(before) == 4 and len(after) == 2:
        return nodes.add(node, aten.flatten.using_ints, source, 1)
    if len(before) == 2 and after[1:] == (before[1], 1, 1) and nodes.is_fixed(before[1]):
        return nodes.add(node, aten.unflatten.int, source, 1, [int(before[1]), 1, 1])
    return None


def _as_slice(node: fx.Node) -> fx.Node | None:
    """One of the pieces that the channels are split into."""
    split, index = node.args
    if not nodes.calls(split, *SPLITS) or not nodes.has_sure_rank(split):
        return None
    source, pieces, dim = nodes.arguments(split).values()
    sizes, is_signal = nodes.shape(source), views.is_signal(source)
    if (
        not sizes
        or dim % len(sizes) != (1 if is_signal else channel_dim(source))
        or not nodes.is_fixed(sizes[dim])
        or nodes.among(pieces)
    ):
        return None
    channels = split.target(torch.arange(int(sizes[dim])), pieces)[index].tolist()  # type: ignore[operator, union-attr]
    if not channels:
        return None
    piece = nodes.add(node, aten.slice.Tensor, source, dim % len(sizes), channels[0], channels[-1] + 1)
    if not is_signal:
        return piece
    nodes.replace(node, piece)
    nodes.replace(piece, views.on_image(piece, lambda moved: moved))
    return None


def _as_zeros(node: fx.Node) -> fx.Node | None:
    """It then depends on sizes alone."""
    source, size, dtype, layout, device, _ = node.kwargs.values()
    if not is_float(source) or layout is not None or device is not None:
        return None
    return nodes.add(node, aten.zeros.default, size, dtype=dtype or torch.float32, device=torch.device("cpu"))


RULES: list[dict[Any, nodes.Rule]] = [
    matmuls.RULES,
    {aten.reshape.default: _shuffle, aten.new_zeros.default: _as_zeros},
    {aten.reshape.default: _as_flatten, operator.getitem: _as_slice, ops.avg_pool2d.default: _pool_first},
    # Patterns of several nodes, before those are taken one by one.
    attention.RULES,
    heads.RULES,
    epilogues.PATTERNS,
    norms.PATTERNS,
    recurrent.RULES,
    # One walk, since what each does depends on how its input has come to lie.
    volumes.RULES | norms.RULES | resize.RULES | epilogues.RULES | gathers.RULES,
]


def joined(graph: fx.Graph) -> fx.Graph:
    result = nodes.copy_of(graph)
    for rules in RULES:
        nodes.apply_rules(result, rules)
    return result
