"""Turns a graph that PyTorch traced into the form that the passes take."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext import _torch_compat as compat
from torch_ext._frontend import multiply_adds
from torch_ext._frontend.shape_only_ops import RELABEL, RESTORED
from torch_ext._fx import nodes
from torch_ext._fx.errors import NotCapturable
from torch_ext._fx.facts import facts

aten = torch.ops.aten
IDENTITIES = (aten.alias.default, aten.detach.default, aten.detach_.default, aten.lift_fresh.default)
DROPOUTS = tuple(
    getattr(aten, f"{kind}dropout{suffix}").default
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for suffix in ("", "_")
)
# Checks of what export assumed. The size rules replace them.
EXPORT_CHECKS = (aten._assert_scalar, aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)
AUTOCAST = (compat.enter_autocast, compat.exit_autocast)
NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def turns_autocast_on(node: fx.Node) -> bool:
    """The arguments are a device, a dtype and `enabled`."""
    return node.target is compat.enter_autocast and node.args[2:3] != (False,)


def _describe(node: fx.Node, traced: fx.Node) -> None:
    value = traced.meta.get("val")
    if isinstance(value, Tensor):
        facts(node).dtype = value.dtype
        facts(node).shape = tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in value.shape)
    else:
        facts(node).expression = value.node.expr if isinstance(value, torch.SymInt) else None
        facts(node).python_type = next(
            (plain for kind, plain in NUMBERS.items() if isinstance(value, kind)), type(value)
        )


def _note_work(node: fx.Node, traced: fx.Node) -> None:
    if nodes.packet(node) is not None and (result := traced.meta.get("val")) is not None:
        given = fx.map_arg((traced.args, traced.kwargs), lambda source: source.meta.get("val"))
        arguments = nodes.named_arguments(node.target, *given)[1]
        facts(node).multiply_adds = multiply_adds.of_operator(nodes.packet(node).__name__, arguments, result)
        facts(node).elements = multiply_adds.elements(result)


def _as_lists(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else value


def plain_graph(
    traced: fx.Graph, constants: Mapping[fx.Node, Tensor], layer_of: Any
) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
    """ATen's own operators, as the model called them, and for each traced node its counterpart."""
    graph, made = fx.Graph(), {}
    for node in traced.nodes:
        if node in constants:
            made[node] = graph.create_node("get_attr", "constant", name=node.name)
            facts(made[node]).value = constants[node].detach()
        elif node.op == "placeholder":
            made[node] = graph.placeholder(node.name)
        elif node.op == "output":
            graph.output(list(fx.map_arg(node.args[0], made.__getitem__)))
            continue
        elif turns_autocast_on(node):
            raise NotCapturable("forward turns autocast on")
        elif any(node.target is each for each in AUTOCAST):
            continue
        elif node.target is RELABEL:
            made[node] = made[node.all_input_nodes[0]]
        elif node.op == "call_function" and not isinstance(node.target, compat.HigherOrderOperator):
            target = RESTORED.get(node.target, node.target)
            args, kwargs = nodes.named_arguments(target, *fx.map_arg((node.args, node.kwargs), made.__getitem__))
            made[node] = nodes.create(graph, node.op, target, args, {key: _as_lists(x) for key, x in kwargs.items()})
            _note_work(made[node], node)
        else:
            raise NotCapturable("forward changes the grad mode, or uses control-flow operators")
        _describe(made[node], node)
        facts(made[node]).layer, facts(made[node]).origin = layer_of(node), made[node].name
    return graph, made


def without_identities(graph: fx.Graph) -> fx.Graph:
    for node in list(graph.nodes):
        if node.target in IDENTITIES or (node.target in DROPOUTS and not node.kwargs["train"]):
            nodes.replace(node, nodes.first_input(node))
        elif nodes.packet(node) in EXPORT_CHECKS:
            graph.erase_node(node)
    nodes.remove_unused(graph)
    return graph
