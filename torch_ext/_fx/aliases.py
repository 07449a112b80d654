"""Which values may share memory, and how that memory lies when PyTorch runs the graph."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext import _torch_compat as compat
from torch_ext._fx import nodes
from torch_ext._fx.facts import Memory, facts
from torch_ext._fx.layouts import memory_order, storages

aten = torch.ops.aten
# These can return their argument or a view of it, though their schemas do not say so.
UNDECLARED = (
    *(aten.type_as, aten.atleast_1d, aten.atleast_2d, aten.atleast_3d, aten.broadcast_tensors, aten.meshgrid),
    *(aten.sum_to_size, aten.unsafe_split, aten.unsafe_chunk, aten.unsafe_split_with_sizes, aten._unsafe_view),
    *(aten.cartesian_prod, aten.to_dense),
)
IN_PLACE_VIEWS = (aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_, aten.swapaxes_, aten.swapdims_)
# These return a view or a copy, as their argument's strides decide.
MAY_COPY = (aten.reshape, aten.reshape_as, aten.flatten, aten.ravel, aten.contiguous, aten.to, aten.sum_to_size)
# The result of these is dense at every size, if their argument is.
KEEP_DENSE = (
    *(*MAY_COPY, aten.type_as, aten.unflatten, aten.permute, aten.transpose, aten.t, aten.movedim, aten.swapaxes),
    *(aten.squeeze, aten.unsqueeze, aten.mT, aten.numpy_T),
)


def memory_of(node: fx.Node, values: Mapping[fx.Node, Any]) -> Memory:
    """`values` are real or fake, and lie as in an eager call."""
    value, own = values[node], storages(values[node])
    shared = [index for index, source in enumerate(node.all_input_nodes) if own & storages(values[source])]
    return Memory(memory_order(value) if isinstance(value, Tensor) else (), tuple(shared))


def note_memory(node: fx.Node, values: Mapping[fx.Node, Any]) -> None:
    memory = facts(node).memory = memory_of(node, values)
    if memory.shared_with and not _declared_parents(node) and node.target is not operator.getitem:
        facts(node).shares_memory = True  # such as an einsum that only permutes


def _declared_parents(node: fx.Node) -> list[fx.Node]:
    schema = compat.schema_of(node.target)
    if schema is None or all(value.alias_info is None for value in schema.returns):
        return []
    return nodes.among([node.kwargs[each.name] for each in schema.arguments if each.alias_info is not None])


def is_undeclared(node: fx.Node) -> bool:
    return nodes.packet(node) in UNDECLARED or facts(node).shares_memory


def parents(node: fx.Node) -> list[fx.Node]:
    """The arguments whose memory the node's result may lie in."""
    if node.target is operator.getitem:
        source = nodes.first_input(node)
        return [source] if isinstance(source, fx.Node) and parents(source) else []
    if node.target is aten.type_as.default:
        return nodes.among(node.kwargs["self"])
    if is_undeclared(node):
        return [source for source in node.all_input_nodes if nodes.dtype(source) is not None]
    return _declared_parents(node)


def may_view_a_constant(node: fx.Node) -> bool:
    """Once folded, constants are no nodes, and so no parents."""
    source = nodes.first_input(node) if node.target is operator.getitem else node
    if not isinstance(source, fx.Node):
        return True
    schema = compat.schema_of(source.target)
    is_view = schema is not None and any(value.alias_info is not None for value in schema.returns)
    holds_constant = any(isinstance(leaf, Tensor) for leaf in nodes.leaves(source.kwargs))
    return holds_constant and (is_view or is_undeclared(source))


def ancestors(node: fx.Node) -> list[fx.Node]:
    """The node, and then all that it may be a view of, the nearest first."""
    found = [node]
    for each in found:
        found += [parent for parent in parents(each) if parent not in found]
    return found


def descendants(node: fx.Node) -> list[fx.Node]:
    found = [node]
    for each in found:
        found += [user for user in each.users if user not in found and each in parents(user)]
    return found


def group_of(node: fx.Node) -> list[fx.Node]:
    """All that may share memory with the node, in the graph's order."""
    found = {node: None}
    pending = [node]
    while pending:
        each = pending.pop()
        relatives = [*parents(each), *(user for user in each.users if each in parents(user))]
        pending += [relative for relative in relatives if relative not in found]
        found |= dict.fromkeys(relatives)
    return sorted(found)


def groups(graph: fx.Graph) -> list[list[fx.Node]]:
    seen: set[fx.Node] = set()
    result = []
    for node in graph.nodes:
        if node not in seen and node.op != "output":
            result.append(group_of(node))
            seen.update(result[-1])
    return result


def writers(group: list[fx.Node]) -> list[fx.Node]:
    return sorted({user for node in group for user in node.users if node in nodes.written(user)})


def is_dense(node: fx.Node) -> bool:
    """True if, at every size, it fills its memory with no gap or overlap. The caller's own tensors may not."""
    if nodes.packet(node) is aten.contiguous:
        return True
    keeps = nodes.packet(node) in KEEP_DENSE or nodes.written(node)
    return all(keeps and is_dense(parent) for parent in parents(node)) and node.op != "placeholder"
