"""Marks the dtypes and ranks that could be other than the example's, so that no pass relies on them."""

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts

aten = torch.ops.aten
# These raise unless their input has the dtype of their weight.
WEIGHTED = (
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.linear),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)
# These give bool whatever they take.
COMPARISONS = (
    aten.eq,
    aten.ne,
    aten.lt,
    aten.le,
    aten.gt,
    aten.ge,
    aten.logical_not,
    aten.logical_and,
    aten.logical_or,
)
KEEP_DTYPE = (
    *(aten.batch_norm, aten.layer_norm, aten.group_norm, aten.relu, aten.relu_, aten.pad, aten.max_pool2d),
    *(aten.avg_pool2d, aten.reshape, aten.flatten, aten.permute, aten.transpose, aten.contiguous, aten.clone),
)


def _follows_its_weight(node: fx.Node) -> bool:
    return nodes.packet(node) in WEIGHTED and all(map(nodes.has_sure_dtype, nodes.among(node.kwargs["weight"])))


def _spread_dtypes(graph: fx.Graph) -> None:
    for node in graph.nodes:
        sources = node.all_input_nodes
        if nodes.packet(node) is aten.type_as:
            sources = nodes.among(node.kwargs["other"])
        elif nodes.packet(node) in (*WEIGHTED, aten.embedding):
            sources = nodes.among(node.kwargs["weight"])
        elif (
            isinstance(node.kwargs.get("dtype"), torch.dtype)
            or nodes.is_size_query(node)
            or nodes.packet(node) in COMPARISONS
        ):
            sources = []
        if node.op != "placeholder" and all(map(nodes.has_sure_dtype, sources)):
            facts(node).sure_dtype = True


def note_dtypes(graph: fx.Graph) -> None:
    """A dtype is sure if no input can change it, or if a call that did would raise."""
    _spread_dtypes(graph)
    for node in reversed(graph.nodes):
        if _follows_its_weight(node) or (nodes.packet(node) in KEEP_DTYPE and nodes.has_sure_dtype(node)):
            facts(nodes.first_input(node)).sure_dtype = True
    _spread_dtypes(graph)


def _squeezes_a_free_size(node: fx.Node) -> bool:
    sizes = nodes.shape(nodes.first_input(node)) if nodes.packet(node) is aten.squeeze else ()
    chosen = node.kwargs.get("dim", list(range(len(sizes))))
    return bool(sizes) and any(
        not nodes.has_fixed_size(nodes.first_input(node), dim)  # type: ignore[arg-type]
        for dim in (chosen if isinstance(chosen, list | tuple) else [chosen])
    )


def note_ranks(graph: fx.Graph) -> None:
    """`squeeze` drops a dimension only in those calls where its size is 1."""
    for node in graph.nodes:
        tensors = [source for source in node.all_input_nodes if not nodes.has_sure_rank(source) or nodes.shape(source)]
        sure = [source for source in tensors if nodes.has_sure_rank(source)]
        broadcasts = nodes.has_tag(node, torch.Tag.pointwise) and len(nodes.shape(node)) in map(
            len, map(nodes.shape, sure)
        )
        sets_rank = node.target is aten.reshape.default or nodes.is_size_query(node) or broadcasts
        if _squeezes_a_free_size(node) or (len(sure) < len(tensors) and not sets_rank):
            facts(node).sure_rank = False
