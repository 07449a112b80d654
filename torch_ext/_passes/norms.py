"""Puts norms and softmax in the engine where the values lie as it needs them, and otherwise on single operators."""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._library import ops
from torch_ext._passes import nodes, steps, views
from torch_ext._passes.nodes import require

aten = torch.ops.aten


def _single(node: fx.Node, target: Any, *args: Any) -> fx.Node:
    return steps.add_helper(node, target, *args, sizes=nodes.shape(node))


def _over_channels(node: fx.Node, kind: str, source: fx.Node, **fields: Any) -> fx.Node:
    """Of the last dimension."""
    if len(nodes.shape(node)) == 4:
        image = views.permuted(node, source, views.TO_FIRST)
        return views.permuted(node, steps.add_step(node, kind, [image], nodes.shape(image), **fields), views.TO_LAST)
    added = steps.sole_source(source, node, "add")
    if added and added.keys() == {"inputs"} and len(source.users) == 1:
        first, second = added["inputs"]
        if nodes.shape(first) == nodes.shape(second):
            return steps.add_step(node, kind, [first], residual=second, **fields)
    return steps.add_step(node, kind, [source], **fields)


def _trailing_norm(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    source, sizes, weight, bias = values["input"], values["normalized_shape"], values["weight"], values.get("bias")
    steps.require_float(source, *(term for term in (weight, bias) if term is not None))
    kind = nodes.label(node)
    if len(sizes) > 1 or nodes.among([sizes, weight, bias]) or len(nodes.shape(node)) == 5:
        terms = [weight, bias] if kind == "layer_norm" else [weight]
        return _single(node, getattr(ops, kind).default, source, sizes, *terms, values["eps"])
    epsilon = torch.finfo(torch.float32).eps if values["eps"] is None else values["eps"]
    return _over_channels(node, kind, source, scale=weight, shift=bias, epsilon=float(epsilon))


def _spelt_out_rms_norm(node: fx.Node) -> fx.Node | None:
    """x * rsqrt(mean(x ** 2) + epsilon), or that times a weight."""
    for x, other in (tuple(node.kwargs.values()), tuple(node.kwargs.values())[::-1]):
        fields = steps.sole_source(x, node, "rms_norm")
        is_weight = isinstance(other, Tensor) and steps.is_float(other) and other.shape == nodes.shape(x)[-1:]
        if fields and "scale" not in fields and is_weight:
            return steps.extended(x, node, scale=other)  # type: ignore[arg-type]
        chain: list[Any] = [other]
        for target in (aten.rsqrt.default, aten.add.Tensor, aten.mean.dim, aten.pow.Tensor_Scalar):
            chain += [nodes.first_input(chain[-1])] if nodes.calls(chain[-1], target) else []
        if len(chain) < 5 or chain[4] is not x or not steps.is_float(x) or len(nodes.shape(x)) == 5:
            continue
        _, add, mean, square = (each.kwargs for each in chain[:4])
        is_last = mean["dim"] in ([-1], [len(nodes.shape(x)) - 1]) and mean["keepdim"] and mean["dtype"] is None
        if is_last and square["exponent"] == 2 and add["alpha"] == 1 and type(add["other"]) is float:
            return _over_channels(node, "rms_norm", x, epsilon=add["other"])  # type: ignore[arg-type]
    return None


def _group_norm(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    source, terms = values["input"], [values["weight"], values["bias"]]
    steps.require_float(source, *(term for term in terms if term is not None))
    groups = values.get("num_groups", nodes.shape(source)[1])
    require(not nodes.among(groups) and nodes.is_fixed(groups), "its groups depend on a size")
    require(values.get("use_input_stats", True) and values.get("running_mean") is None, "it keeps running statistics")
    if views.is_signal(source) and not nodes.among(terms):
        return views.on_image(node, _group_norm)
    if not steps.is_channels_last(source) or nodes.among(terms):
        return _single(node, ops.group_norm.default, source, int(groups), *terms, values["eps"])
    fields = {"groups": int(groups), "scale": terms[0], "shift": terms[1], "epsilon": float(values["eps"])}
    return steps.add_step(node, "group_norm", [source], **fields)


def _softmax(node: fx.Node) -> fx.Node:
    source, dim = nodes.first_input(node), node.kwargs["dim"]
    steps.require_float(source)
    nodes.require_dtype(node, torch.float32)
    if steps.is_channels_last(source) if steps.is_image(source) else nodes.is_ours(source):
        return steps.add_step(node, "softmax", [source], axis=dim % len(nodes.shape(source)))  # type: ignore[operator]
    return _single(node, ops.softmax.default, source, dim)


PATTERNS: dict[Any, nodes.Rule] = {aten.mul.Tensor: _spelt_out_rms_norm}
RULES: dict[Any, nodes.Rule] = {
    aten.layer_norm.default: _trailing_norm,
    aten.rms_norm.default: _trailing_norm,
    aten.group_norm.default: _group_norm,
    aten.instance_norm.default: _group_norm,
    aten.softmax.int: _softmax,
}
