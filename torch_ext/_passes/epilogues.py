"""Takes the activations, batch norms and arithmetic that `fuse` left, into the step before them where it can."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._passes import nodes, steps, views
from torch_ext._passes.activations import ACTIVATIONS, ADD, DIV, MUL, SUB
from torch_ext._passes.nodes import NO_NEIGHBOUR, require

aten = torch.ops.aten
WEIGHTED = ("conv", "transposed_conv", "linear")
BINARY: dict[Any, str] = {ADD: "add", SUB: "subtract", MUL: "multiply", DIV: "divide"}
END_IN_AN_ACTIVATION = (*WEIGHTED, *BINARY.values(), "pass", "layer_norm", "rms_norm", "group_norm")
MORE_ACTIVATIONS: dict[Any, Any] = {
    aten.tanh.default: lambda _: ("tanh", 0.0, 0.0),
    aten.mish.default: lambda _: ("mish", 0.0, 0.0),
    aten.elu.default: lambda a: ("elu", a["alpha"] if (a["scale"], a["input_scale"]) == (1, 1) else None, 0.0),
}


def _is_near_engine(value: Any) -> bool:
    """An image lies as the engine's do, and rows come from it."""
    if nodes.calls(value, aten.slice.Tensor):
        return _is_near_engine(nodes.first_input(value))
    return steps.is_channels_last(value) if steps.is_image(value) else nodes.is_ours(value)


def is_open(source: Any, node: fx.Node, kinds: Any, *used: str) -> bool:
    """True for a step of these kinds that only `node` reads, with no activation yet and none of these fields."""
    fields = steps.sole_source(source, node, *kinds)
    return fields is not None and not fields.keys() & {"activation", "slopes", *used}


def _joined_or_alone(node: fx.Node, source: fx.Node, joins: bool, **fields: Any) -> fx.Node:
    if joins:
        return steps.extended(source, node, **fields)
    steps.require_float(source)
    require(_is_near_engine(source), NO_NEIGHBOUR)
    return steps.add_step(node, "pass", [source], **fields)


def _activation(node: fx.Node) -> fx.Node:
    name, *numbers = (ACTIVATIONS | MORE_ACTIVATIONS)[node.target](node.kwargs)
    require(
        all(type(each) in (int, float) and math.isfinite(each) for each in numbers),
        "it lacks a finite, constant bound",
    )
    require(name != "clamp" or numbers[0] <= numbers[1], "its bounds cross")
    source = nodes.first_input(node)
    return _joined_or_alone(
        node, source, is_open(source, node, END_IN_AN_ACTIVATION), activation=[name, *map(float, numbers)]
    )


def _prelu(node: fx.Node) -> fx.Node:
    source, slopes = nodes.first_input(node), node.kwargs["weight"]
    steps.require_constant(slopes)
    assert isinstance(slopes, Tensor)
    if views.is_signal(source):
        return views.on_image(node, _prelu)
    require(slopes.numel() == 1 or steps.channel_dim(source) == 1, NO_NEIGHBOUR)
    kinds = (*WEIGHTED, "pass", *["group_norm"] * (slopes.numel() == 1))
    return _joined_or_alone(node, source, is_open(source, node, kinds, "gate"), slopes=slopes)


def batch_norm_fields(node: fx.Node) -> dict[str, Any]:
    values: Any = node.kwargs
    statistics = [values["running_mean"], values["running_var"]]
    require(not values["training"], "it takes its statistics from the batch")
    steps.require_constant(*statistics, values["weight"], values["bias"])
    return {
        "statistics": statistics,
        "scale": values["weight"],
        "shift": values["bias"],
        "epsilon": float(values["eps"]),
    }


def _batch_norm(node: fx.Node) -> fx.Node:
    source, fields = nodes.first_input(node), batch_norm_fields(node)
    if views.is_signal(source):
        return views.on_image(node, _batch_norm)
    require(steps.channel_dim(source) == 1, NO_NEIGHBOUR)
    joins = is_open(source, node, ("conv", "transposed_conv", "pass"), "residual", "scale", "statistics", "gate")
    return _joined_or_alone(node, source, joins, **fields)


def _quick_gelu(node: fx.Node) -> fx.Node | None:
    """x * sigmoid(x * factor)"""
    a, b = node.kwargs.values()
    for x, gate in ((a, b), (b, a)):
        inner: Any = nodes.first_input(gate) if nodes.calls(gate, aten.sigmoid.default) else None  # type: ignore[arg-type]
        if nodes.calls(inner, MUL) and inner.kwargs["self"] is x and type(factor := inner.kwargs["other"]) is float:
            is_alone = list(gate.users) == [node] and list(inner.users) == [gate]  # type: ignore[union-attr]
            if is_alone and steps.is_float(x) and math.isfinite(factor):
                return steps.add_step(node, "pass", [x], activation=["quick_gelu", factor, 0.0])
    return None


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
    if not nodes.calls(total, ADD) or not steps.is_float(x) or total.kwargs["alpha"] != 1:
        return None
    cubed = _operand(_operand(total.kwargs["other"], MUL, 0.044715), aten.pow.Tensor_Scalar, 3)
    if total.kwargs["self"] is not x or cubed is not x:
        return None
    step = steps.add_step(node, "pass", [x], activation=["gelu_tanh", 0.0, 0.0])
    step.meta["label"] = "gelu"
    return step


def _lone_activation(source: Any, node: fx.Node) -> tuple[Any, Any]:
    """The operand before an activation that only `node` reads, and that activation."""
    fields = steps.sole_source(source, node, "pass")
    if (
        fields is None
        or fields.keys() != {"inputs", "activation"}
        or len(fields["inputs"]) > 1
        or len(source.users) > 1
    ):
        return source, None
    return fields["inputs"][0], fields["activation"]


def _late_activation(node: fx.Node) -> fx.Node | None:
    """One that was found before its step existed."""
    source, activation = node.kwargs["inputs"][0], node.kwargs.get("activation")  # type: ignore[index]
    if node.kwargs["kind"] == "pass" and activation and is_open(source, node, END_IN_AN_ACTIVATION):
        return steps.extended(source, node, activation=activation)  # type: ignore[arg-type]
    return None


def _arithmetic(node: fx.Node) -> fx.Node:
    a, b = (node.kwargs[name] for name in ("self", "other"))
    require(node.kwargs.get("alpha", 1) == 1, "it scales its operand")
    require(all(isinstance(each, Tensor) or nodes.shape(each) for each in (a, b)), NO_NEIGHBOUR)
    steps.require_float(a, b)
    whole: list[Any] = [each for each in (a, b) if nodes.shape(each) == nodes.shape(node)]
    feeds_a_norm = not steps.is_image(node) and any(user.target is aten.layer_norm.default for user in node.users)
    require(feeds_a_norm or any(map(_is_near_engine, whole)), NO_NEIGHBOUR)
    if node.target is ADD and len(whole) == 2 and a is not b:
        other, source = sorted(whole)
        if is_open(source, node, WEIGHTED, "residual"):
            return steps.extended(source, node, residual=other)
    (a, left), (b, right) = _lone_activation(a, node), _lone_activation(b, node)
    return steps.add_step(node, BINARY[node.target], [a, b], left=left, right=right)


def _below_views(rule: nodes.Rule) -> nodes.Rule:
    """A constant would have to be reshaped, and so stored twice."""

    def apply(node: fx.Node) -> Any:
        if any(isinstance(value, Tensor) for value in node.kwargs.values()) or (view := views.sink_view(node)) is None:
            return rule(node)
        nodes.apply(rule, nodes.first_input(view))
        return view

    return apply


PATTERNS: dict[Any, nodes.Rule] = {MUL: lambda node: _quick_gelu(node) or _tanh_gelu(node)}
RULES: dict[Any, nodes.Rule] = {
    **dict.fromkeys([*ACTIVATIONS, *MORE_ACTIVATIONS], _below_views(_activation)),
    **dict.fromkeys(BINARY, _below_views(_arithmetic)),
    aten.prelu.default: _prelu,
    aten.batch_norm.default: _batch_norm,
    steps.engine_step: _late_activation,
}
