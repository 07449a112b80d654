"""Turns in-place operators into their plain forms, wherever nothing could tell the difference."""

from typing import Any

import torch
from torch import fx

from torch_ext import _torch_compat as compat
from torch_ext._fx import aliases, nodes
from torch_ext._fx.errors import NotCapturable
from torch_ext._fx.facts import facts

aten = torch.ops.aten
READ_STRIDES = (aten.as_strided, aten.as_strided_scatter, aten.sym_stride, aten.sym_storage_offset)
UNTAGGED_POINTWISE = (aten.relu6, aten.hardtanh, aten.leaky_relu, aten.hardsigmoid, aten.hardswish, aten.masked_fill)


def plain_form(target: Any) -> Any:
    """Found by its arguments, since the overloads of `pow_` and `pow` have different names."""

    def arguments(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in compat.schema_of(overload).arguments]

    name = target.overloadpacket.__name__
    packet = getattr(aten, name[:-1], None) if target.namespace == "aten" and name.endswith("_") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((overload for overload in overloads if arguments(overload) == arguments(target)), None)


def _is_seen(node: fx.Node, target: fx.Node) -> bool:
    """True if the caller, the model or a later node holds the memory that `node` writes."""
    before = set(aliases.group_of(target)) - set(aliases.descendants(node))
    return any(each.op != "call_function" or any(user > node for user in nodes.readers(each)) for each in before)


def _is_dead_write(node: fx.Node) -> bool:
    targets = nodes.written(node)
    is_random = nodes.has_tag(node, torch.Tag.nondeterministic_seeded)
    is_known = getattr(node.target, "namespace", "") == "aten" and not is_random
    return bool(targets) and is_known and not any(_is_seen(node, target) for target in targets)


def writes_slices(node: fx.Node) -> bool:
    """At the places along one dimension that a vector of indices names, as into a static cache."""
    if node.target is aten.index_put_.default and not node.kwargs["accumulate"]:
        indices = nodes.among(node.kwargs["indices"])
        is_alone = len(indices) == sum(each is not None for each in nodes.arguments(node)["indices"]) == 1
        is_whole = len(nodes.sizes(node.kwargs["values"])) == len(nodes.shape(node))
        return is_alone and is_whole and nodes.dtype(indices[0]) == torch.int64 and len(nodes.shape(indices[0])) == 1
    return node.target is aten.index_copy_.default


def has_plain_form(node: fx.Node) -> bool:
    if (plain := plain_form(node.target)) is None or nodes.written(node) != [nodes.first_input(node)]:
        return False
    is_pointwise = torch.Tag.pointwise in plain.tags or plain.overloadpacket in UNTAGGED_POINTWISE
    return is_pointwise or writes_slices(node)


def _undo_write(node: fx.Node) -> None:
    target = nodes.first_input(node)
    if not has_plain_form(node) or not aliases.is_dense(target) or _is_seen(node, target):
        return
    plain = plain_form(node.target)
    if writes_slices(node):
        if not any(map(writes_slices, (target, *node.users))):  # each would copy it all
            nodes.replace(node, nodes.add(node, plain, **node.kwargs))
        return
    # The plain form may promote, or give booleans. A write always keeps its target's dtype.
    on_meta = {
        source: torch.empty([1] * len(nodes.shape(source)), dtype=nodes.dtype(source), device="meta")
        if nodes.dtype(source)
        else (facts(source).python_type or int)(1)
        for source in node.all_input_nodes
    }
    result = nodes.add(node, plain, **node.kwargs)
    facts(result).dtype = nodes.run(result, on_meta).dtype
    facts(result).sure_dtype = all(map(nodes.has_sure_dtype, node.all_input_nodes))
    tensors = [source for source in node.all_input_nodes if nodes.dtype(source)]
    if nodes.dtype(result) != nodes.dtype(node) or (len(tensors) > 1 and not facts(result).sure_dtype):
        if nodes.has_sure_dtype(target):
            result = nodes.add(node, aten.to.dtype, result, nodes.dtype(node))
        else:
            result = nodes.add(node, aten.type_as.default, result, target)
    nodes.replace(node, result)


def undo_writes(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if nodes.packet(node) in aliases.IN_PLACE_VIEWS:
            # Later nodes read this one, and other views keep their own sizes.
            if nodes.first_input(node).op != "call_function":
                raise NotCapturable("forward changes the shape of an input or a buffer in place")
            node.target = plain_form(node.target)
        elif nodes.packet(node) in READ_STRIDES or nodes.has_tag(node, torch.Tag.inplace_view):
            raise NotCapturable("forward depends on a tensor's strides")
    for node in list(graph.nodes):
        if nodes.written(node):
            _undo_write(node)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and (_is_dead_write(node) or not nodes.has_effect(node)):
            graph.erase_node(node)
