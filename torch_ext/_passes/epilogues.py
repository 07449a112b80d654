"""Takes activations, batch norms, biases and residuals into the epilogue of the node before them."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine
from torch_ext._lowering import images, norms
from torch_ext._lowering.activations import ACTIVATIONS, ADD, MUL, activation_of
from torch_ext._passes import sink_views

aten = torch.ops.aten
WEIGHTED = ("conv", "transposed_conv", "linear")
END_IN_AN_ACTIVATION = (*WEIGHTED, "affine", "layer_norm", "rms_norm", "group_norm")
RESHAPES = (aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)
VIEWS = (*RESHAPES, aten.permute.default, aten.transpose.int, aten.squeeze.dim, aten.unsqueeze.default)


def _is_open(source: Any, node: fx.Node, kinds: Any, *used: str) -> bool:
    """True for a node of these kinds that only `node` reads, with no activation yet and none of these fields."""
    fields = engine.sole_source(source, node, *kinds)
    return fields is not None and not fields.keys() & {"activation", "slopes", *used}


def _channels_are_second(layer: fx.Node) -> bool:
    axis = -1 if engine.kind(layer) == "linear" else nodes.arguments(layer).get("axis", 1)
    return nodes.has_sure_rank(layer) and axis % len(nodes.shape(layer)) == 1


def join_activation(node: fx.Node) -> fx.Node | None:
    source = nodes.first_input(node)
    return (
        engine.extended(source, node, activation=activation_of(node))
        if _is_open(source, node, END_IN_AN_ACTIVATION)
        else None
    )


def _join_affine(node: fx.Node) -> fx.Node | None:
    """An activation became an `affine` node while the group norm before it was still PyTorch's."""
    source, fields = engine.source(node), nodes.arguments(node)
    only_activates = fields.keys() == {"inputs", "axis", "activation"} and len(fields["inputs"]) == 1
    if not only_activates or not _is_open(source, node, ["group_norm"]):
        return None
    return engine.extended(source, node, activation=fields["activation"])


def join_per_channel(node: fx.Node) -> fx.Node | None:
    """A batch norm, or a PReLU."""
    source, fields = nodes.first_input(node), norms.per_channel_fields(node)
    if "slopes" not in fields:
        joins = _is_open(source, node, (*WEIGHTED, "affine"), "residual", "scale", "statistics", "gate")
    elif fields["slopes"].numel() == 1:
        return (
            engine.extended(source, node, **fields)
            if _is_open(source, node, (*WEIGHTED, "affine", "group_norm"), "gate")
            else None
        )
    else:
        joins = _is_open(source, node, (*WEIGHTED, "affine"), "gate")
    return engine.extended(source, node, **fields) if joins and _channels_are_second(source) else None


def _join_sum(node: fx.Node) -> fx.Node | None:
    a, b, alpha = nodes.arguments(node).values()
    if alpha != 1 or not all(map(engine.is_float, (a, b))) or a is b:
        return None
    if isinstance(b, Tensor):
        is_bias = b.shape == nodes.shape(a)[-1:] and _is_open(a, node, ["linear"], "bias", "residual", "statistics")
        return engine.extended(a, node, bias=b) if is_bias else None
    if not nodes.shape(a) == nodes.shape(b) == nodes.shape(node):
        return None
    other, source = sorted([a, b])
    return engine.extended(source, node, residual=other) if _is_open(source, node, WEIGHTED, "residual") else None


def _below_views(rule: nodes.Rule) -> nodes.Rule:
    def apply(node: fx.Node) -> Any:
        takes_channels = node.target is aten.prelu.default and not images.is_signal(nodes.first_input(node))
        if takes_channels or (view := sink_views.sink_view(node)) is None:
            return rule(node)
        nodes.apply(rule, nodes.first_input(view))
        return view

    return apply


def _join_through_views(node: fx.Node) -> fx.Node | None:
    """An activation commutes with any view, as when an image has become tokens."""
    reader, source = node, nodes.first_input(node)
    while nodes.calls(source, *VIEWS) and nodes.readers(source) == [reader]:
        reader, source = source, nodes.first_input(source)
    if not _is_open(source, reader, END_IN_AN_ACTIVATION):
        return None
    engine.extended(source, node, activation=activation_of(node))
    return nodes.first_input(node)


def _without_flattening(node: fx.Node) -> fx.Node | None:
    """`addmm` and batch norm take two dimensions, so models flatten their tokens around them. The engine need not."""
    inner, sizes = nodes.first_input(node), nodes.shape(node)
    is_linear = engine.kind(inner) == "linear" and "residual" not in inner.kwargs
    if not (is_linear or nodes.calls(inner, aten.batch_norm.default)) or len(inner.users) > 1:
        return None
    flat = engine.source(inner) if is_linear else nodes.first_input(inner)
    if not nodes.calls(flat, *RESHAPES) or nodes.shape(inner)[1:] != sizes[-1:]:
        return None
    source = nodes.first_input(flat)
    if not nodes.has_sure_rank(source) or nodes.shape(source) != (*sizes[:-1], nodes.shape(flat)[-1]):
        return None
    if is_linear:
        return nodes.add(inner, inner.target, **{**inner.kwargs, "inputs": [source]}, sizes=sizes)
    joins = _is_open(source, flat, ["linear"], "residual", "scale", "statistics") and list(flat.users) == [inner]
    return engine.extended(source, inner, **norms.per_channel_fields(inner)) if joins else None


def _operand(node: Any, target: Any, number: float) -> Any:
    """The x in `x * number`, or in such a sum or power, if nothing else reads the result."""
    if not nodes.calls(node, target) or len(node.users) > 1 or node.kwargs.get("alpha", 1) != 1:
        return None
    x, given = list(node.kwargs.values())[:2]
    return x if type(given) in (int, float) and math.isclose(given, number, rel_tol=1e-7) else None


def _tanh_gelu(node: fx.Node) -> fx.Node | None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"""
    half, gate = node.kwargs.values()
    x, tanh = _operand(half, MUL, 0.5), _operand(gate, ADD, 1)
    is_tanh = nodes.calls(tanh, aten.tanh.default)
    total: Any = _operand(nodes.first_input(tanh), MUL, math.sqrt(2 / math.pi)) if is_tanh else None
    if not nodes.calls(total, ADD) or not engine.is_float(x) or total.kwargs["alpha"] != 1:
        return None
    cubed = _operand(_operand(total.kwargs["other"], MUL, 0.044715), aten.pow.Tensor_Scalar, 3)
    return (
        nodes.add(node, aten.gelu.default, x, approximate="tanh") if total.kwargs["self"] is x and cubed is x else None
    )


def _quick_gelu(node: fx.Node) -> fx.Node | None:
    """x * sigmoid(x * factor), after a layer."""
    a, b = nodes.arguments(node).values()
    for x, gate in ((a, b), (b, a)):
        inner: Any = nodes.first_input(gate) if nodes.calls(gate, aten.sigmoid.default) else None
        if (
            not nodes.calls(inner, MUL)
            or inner.kwargs["self"] is not x
            or type(factor := inner.kwargs["other"]) is not float
        ):
            continue
        is_alone = list(gate.users) == [node] and list(inner.users) == [gate] and set(nodes.readers(x)) == {node, inner}
        is_open = engine.kind(x) in WEIGHTED and not x.kwargs.keys() & {"activation", "slopes"} and engine.is_float(x)
        if is_alone and is_open and math.isfinite(factor):
            nodes.update(x, activation=["quick_gelu", factor, 0.0])
            facts(x).fused += ("quick_gelu",)
            return x
    return None


def _pool_first(pool: fx.Node) -> fx.Node | None:
    """An average and a 1x1 convolution commute, and the convolution has less to do after it. DenseNet has these."""
    conv, window = engine.source(pool), nodes.arguments(pool)
    if not _is_open(conv, pool, ["conv"], "residual") or len(conv.users) > 1:
        return None
    weight, stride, padding = (conv.kwargs[name] for name in ("weight", "stride", "padding"))
    is_pointwise = weight.shape[2:] == (1, 1) and set(stride) == {1} and not any(padding)
    if not is_pointwise or any(window["padding"]) or set(window["stride"]) == {1}:
        return None
    batch, _, *pixels = nodes.shape(pool)
    sizes = (batch, nodes.shape(engine.source(conv))[1], *pixels)
    pooled = nodes.add(pool, pool.target, **{**window, "inputs": conv.kwargs["inputs"]}, sizes=sizes)
    moved = nodes.add(conv, conv.target, **{**conv.kwargs, "inputs": [pooled]}, sizes=nodes.shape(pool))
    pool.prepend(moved)
    return moved


PATTERNS: nodes.Rules = {
    MUL: lambda node: _quick_gelu(node) or _tanh_gelu(node),
    engine.Operator("avg_pool"): _pool_first,
}
THROUGH_VIEWS: nodes.Rules = dict.fromkeys(ACTIVATIONS, _join_through_views)
RULES: nodes.Rules = {
    **dict.fromkeys(ACTIVATIONS, _below_views(join_activation)),
    **dict.fromkeys([aten.batch_norm.default, aten.prelu.default], _below_views(join_per_channel)),
    ADD: _below_views(_join_sum),
    engine.Operator("affine"): _join_affine,
    **dict.fromkeys(RESHAPES, _without_flattening),
    **dict.fromkeys([aten.permute.default, aten.unsqueeze.default], sink_views.cancel_views),
}
