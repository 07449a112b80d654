"""The grouped matrix multiplication of a mixture of experts."""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._fx.nodes import require
from torch_ext._ir import engine

FLOATS = (torch.float32, *nodes.NARROW)
# PyTorch's own takes only bfloat16 while it is traced, so transformers has registered the same for other dtypes.
OPERATORS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


def _cast(like: fx.Node, value: fx.Node, dtype: Any) -> fx.Node:
    if nodes.dtype(value) == dtype:
        return value
    cast = nodes.add_helper(like, torch.ops.aten.to.dtype, value, dtype, sizes=nodes.shape(value), of=value)
    return describe(cast, cast, dtype=dtype)


def _grouped(node: fx.Node) -> fx.Node:
    rows, weight, ends, *options = nodes.arguments(node).values()
    require(isinstance(weight, Tensor) and weight.dim() == 3, "its weights are computed in each call")
    require(
        len(nodes.shape(rows)) == 2 and ends is not None and all(x is None for x in options),
        "it is no layer of experts",
    )
    engine.require_supported(rows, weight, dtypes=FLOATS)
    engine.require_supported(ends, dtypes=(torch.int32,))
    layer = engine.add(node, "grouped_linear", [_cast(node, rows, torch.float32)], weight=weight, ends=ends)
    work = facts(node).elements * weight.size(1)
    describe(layer, layer, dtype=torch.float32, varies=False, multiply_adds=work, label="grouped_linear")
    return _cast(node, layer, nodes.dtype(node))


def lower_experts(graph: fx.Graph) -> None:
    nodes.apply_rules(graph, {node.target: _grouped for node in graph.nodes if str(node.target) in OPERATORS})
