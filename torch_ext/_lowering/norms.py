"""Layer, RMS, group and batch norm, PReLU and softmax."""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._fx.nodes import require
from torch_ext._ir import engine
from torch_ext._library import ops
from torch_ext._lowering.activations import ADD, MUL

aten = torch.ops.aten


def _over_last_dimension(node: fx.Node, kind: str, source: fx.Node, **fields: Any) -> fx.Node:
    residual = None
    if nodes.calls(source, ADD) and list(source.users) == [node] and source.kwargs["alpha"] == 1:
        terms: Any = [source.kwargs["self"], source.kwargs["other"]]
        is_whole = all(engine.is_float(each) and nodes.shape(each) == nodes.shape(node) for each in terms)
        if is_whole and not any(engine.sole_source(each, source, "linear") for each in terms):
            source, residual = terms
    norm = engine.add(node, kind, [source], residual=residual, **fields)
    facts(norm).channels_last = False
    return norm


def _trailing_norm(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    source, sizes, weight, bias = values["input"], values["normalized_shape"], values["weight"], values.get("bias")
    engine.require_float(source, *(term for term in (weight, bias) if term is not None))
    kind = nodes.label(node)
    if len(sizes) > 1 or nodes.among([sizes, weight, bias]):
        terms = [weight, bias] if kind == "layer_norm" else [weight]
        return nodes.add(node, getattr(ops, kind).default, source, sizes, *terms, values["eps"])
    epsilon = torch.finfo(torch.float32).eps if values["eps"] is None else values["eps"]
    return _over_last_dimension(node, kind, source, scale=weight, shift=bias, epsilon=float(epsilon))


def _decomposed_rms_norm(node: fx.Node) -> fx.Node | None:
    """x * rsqrt(mean(x ** 2) + epsilon), or that times a weight."""
    for x, other in (tuple(node.kwargs.values()), tuple(node.kwargs.values())[::-1]):
        fields = engine.sole_source(x, node, "rms_norm")
        is_weight = isinstance(other, Tensor) and engine.is_float(other) and other.shape == nodes.shape(x)[-1:]
        if fields and not fields.keys() & {"scale", "activation"} and is_weight:
            return engine.extended(x, node, scale=other)  # type: ignore[arg-type]
        chain: list[Any] = [other]
        for target in (aten.rsqrt.default, ADD, aten.mean.dim, aten.pow.Tensor_Scalar):
            chain += [nodes.first_input(chain[-1])] if nodes.calls(chain[-1], target) else []
        if len(chain) < 5 or chain[4] is not x or not engine.is_float(x):
            continue
        _, add, mean, square = (each.kwargs for each in chain[:4])
        is_last = mean["dim"] in ([-1], [len(nodes.shape(x)) - 1]) and mean["keepdim"] and mean["dtype"] is None
        if is_last and square["exponent"] == 2 and add["alpha"] == 1 and type(add["other"]) is float:
            norm = _over_last_dimension(node, "rms_norm", x, epsilon=add["other"])  # type: ignore[arg-type]
            facts(norm).label = "rms_norm"
            return norm
    return None


def _group_norm(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    source, terms = values["input"], [values["weight"], values["bias"]]
    engine.require_float(source, *(term for term in terms if term is not None))
    groups = values.get("num_groups", nodes.shape(source)[1])
    require(not nodes.among(groups) and nodes.is_fixed(groups), "its groups depend on a size")
    require(values.get("use_input_stats", True) and values.get("running_mean") is None, "it keeps running statistics")
    if nodes.among(terms):
        return nodes.add(node, ops.group_norm.default, source, int(groups), *terms, values["eps"])
    fields = {"groups": int(groups), "scale": terms[0], "shift": terms[1], "epsilon": float(values["eps"])}
    return _lying_like(source, engine.add(node, "group_norm", [source], **fields))


def _softmax(node: fx.Node) -> fx.Node:
    source = nodes.first_input(node)
    engine.require_float(source)
    nodes.require_dtype(node, torch.float32)
    return _lying_like(source, engine.add(node, "softmax", [source], axis=node.kwargs["dim"]))


def _lying_like(source: fx.Node, node: fx.Node) -> fx.Node:
    facts(node).channels_last = engine.is_channels_last(source)
    return node


def per_channel_fields(node: fx.Node) -> dict[str, Any]:
    """Of a batch norm or a PReLU, as an epilogue takes them."""
    values: Any = node.kwargs
    if node.target is aten.prelu.default:
        engine.require_constant(values["weight"])
        return {"slopes": values["weight"]}
    statistics = [values["running_mean"], values["running_var"]]
    require(not values["training"], "it takes its statistics from the batch")
    engine.require_constant(*statistics, values["weight"], values["bias"])
    return {
        "statistics": statistics,
        "scale": values["weight"],
        "shift": values["bias"],
        "epsilon": float(values["eps"]),
    }


def _per_channel(node: fx.Node) -> fx.Node:
    source, fields = nodes.first_input(node), per_channel_fields(node)
    engine.require_float(source)
    is_shared = "slopes" in fields and fields["slopes"].numel() == 1
    return engine.add(node, "affine", [source], axis=engine.channel_dim(source) if is_shared else 1, **fields)


PATTERNS: nodes.Rules = {MUL: _decomposed_rms_norm}
RULES: nodes.Rules = {
    aten.layer_norm.default: _trailing_norm,
    aten.rms_norm.default: _trailing_norm,
    aten.group_norm.default: _group_norm,
    aten.instance_norm.default: _group_norm,
    aten.softmax.int: _softmax,
}
GLUE: nodes.Rules = dict.fromkeys([aten.batch_norm.default, aten.prelu.default], _per_channel)
