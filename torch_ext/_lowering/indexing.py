"""Embeddings, and indexing with tensors."""

from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.nodes import require
from torch_ext._ir import engine
from torch_ext._lowering import elementwise, views

aten = torch.ops.aten


def _gather(node: fx.Node, data: Any, indices: list[Any], axis: int, out_of_range: str) -> fx.Node:
    engine.require_supported(data)
    require(
        0 < len(nodes.sizes(data)) < engine.LARGEST_RANK >= len(nodes.shape(node)),
        "it has too many dimensions, or none",
    )
    return engine.add_glue(node, "gather", [data], indices=indices, axis=axis, out_of_range=out_of_range)


def _embedding(node: fx.Node) -> fx.Node:
    """For other indices than int32 and int64, the engine raises as PyTorch does."""
    return _gather(node, node.kwargs["weight"], [node.kwargs["indices"]], 0, "raises")


def _index_select(node: fx.Node) -> fx.Node:
    data, dim, index = nodes.arguments(node).values()
    require(len(nodes.sizes(index)) == 1 and nodes.has_sure_rank(index), "its index is no vector")
    return _gather(node, data, [index], dim, "raises")


def _index(node: fx.Node) -> fx.Node:
    data, indices = nodes.arguments(node).values()
    dims = [dim for dim, each in enumerate(indices) if each is not None]
    require(dims and dims[-1] - dims[0] == len(dims) - 1, "it indexes dimensions that are not adjacent")
    engine.require_supported(*(indices[dim] for dim in dims), dtypes=elementwise.INTEGERS)
    return _gather(node, data, [indices[dim] for dim in dims], dims[0], "wraps")


def _gather_elements(node: fx.Node) -> fx.Node:
    data, dim, index, _ = nodes.arguments(node).values()
    engine.require_supported(index, dtypes=elementwise.INTEGERS)
    rank = len(nodes.sizes(index))
    require(rank == len(nodes.sizes(data)) > 0, "it takes a scalar")

    def own_place(axis: int) -> fx.Node:
        places = elementwise.arange(node, 0, nodes.size_of(node, index, axis))
        return views.reshaped(node, places, [1] * (rank - 1 - axis), 1, 0)

    return _gather(node, data, [index if axis == dim % rank else own_place(axis) for axis in range(rank)], 0, "raises")


def _require_slices(data: Any, index: Any, source: Any) -> None:
    engine.require_supported(data, source)
    engine.require_supported(index, dtypes=(torch.int64,))
    require(len(nodes.sizes(index)) == 1, "its index is no vector")
    require(len(nodes.sizes(source)) == len(nodes.sizes(data)) > 0, "its values have another rank")


def _index_copy(node: fx.Node) -> fx.Node:
    data, dim, index, source = nodes.arguments(node).values()
    _require_slices(data, index, source)
    return engine.add_glue(node, "index_copy", [data, source], indices=index, axis=dim)


def _index_put(node: fx.Node) -> fx.Node:
    data, indices, values, accumulates = nodes.arguments(node).values()
    dims = [dim for dim, each in enumerate(indices) if each is not None]
    require(len(dims) == 1 and not accumulates, "it adds up, or indexes several dimensions")
    _require_slices(data, index := indices[axis := dims[0]], values)
    sizes = [
        nodes.size_of(node, *((index, 0) if dim == axis else (data, dim))) for dim in range(len(nodes.sizes(data)))
    ]
    source = views.expanded(node, values, sizes)
    return engine.add_glue(node, "index_copy", [data, source], indices=index, axis=axis, wraps=True)


GLUE: nodes.Rules = {
    aten.embedding.default: _embedding,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.gather.default: _gather_elements,
    aten.index_copy.default: _index_copy,
    aten.index_put.default: _index_put,
}
