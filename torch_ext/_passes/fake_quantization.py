"""Spells each of PT2E's pairs of quantize and dequantize as one fake quantizer, so that layouts pass through it."""

from typing import Any

import torch
from torch import fx

from torch_ext._passes import nodes

FAKE = torch.ops.aten.fake_quantize_per_tensor_affine.default
TERMS = ("scale", "zero_point", "quant_min", "quant_max")


def _calls(node: Any, name: str) -> bool:
    is_free = isinstance(node, fx.Node) and not node.meta.get("pinned")
    return is_free and str(node.target) == f"quantized_decomposed.{name}_per_tensor.default"


def join_quantizers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if _calls(node, "dequantize") and _calls(first := nodes.first_input(node), "quantize"):
            source, terms = nodes.first_input(first), [node.kwargs[name] for name in TERMS]
            if terms == [first.kwargs[name] for name in TERMS] and nodes.dtype(source) == nodes.dtype(node):
                nodes.replace(node, nodes.add(node, FAKE, source, *terms))
    nodes.remove_unused(graph)
