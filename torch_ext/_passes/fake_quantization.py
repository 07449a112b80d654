"""Spells each of PT2E's pairs of quantize and dequantize as one fake quantizer, so that layouts pass through it."""

from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts

FAKE = torch.ops.aten.fake_quantize_per_tensor_affine.default
TERMS = ("scale", "zero_point", "quant_min", "quant_max")


def _calls(node: Any, name: str) -> bool:
    is_free = isinstance(node, fx.Node) and not facts(node).pinned
    return is_free and str(node.target) == f"quantized_decomposed.{name}_per_tensor.default"


def _rounds_alike(quantize: fx.Node, dequantize: fx.Node) -> bool:
    """The pair inverts its scale in float64, and the fake quantizer in float32, which can move a tie."""
    scale, integers = nodes.arguments(quantize)["scale"], nodes.arguments(quantize)["dtype"]
    dtypes = {nodes.dtype(nodes.first_input(quantize)), nodes.dtype(dequantize)}
    if integers.is_floating_point or dtypes != {torch.float32} or not isinstance(scale, float) or not scale > 0:
        return False
    given, inverse = torch.tensor([scale, 1 / scale], dtype=torch.float32)
    return bool(1 / given == inverse)


def join_quantizers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if _calls(node, "dequantize") and _calls(first := nodes.first_input(node), "quantize"):
            source, terms = nodes.first_input(first), [node.kwargs[name] for name in TERMS]
            if terms == [first.kwargs[name] for name in TERMS] and _rounds_alike(first, node):
                nodes.replace(node, nodes.add(node, FAKE, source, *terms))
    nodes.remove_unused(graph)
