"""The nodes that have an int8 form."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._ir import engine

KINDS = ("conv", "linear", "transposed_conv")
LONGEST_SUM = 66_000  # 255 * 127 times this many weights still fits int32


@dataclass(frozen=True)
class Layer:
    """The same terms for each kind of node."""

    node: Any
    source: Any
    residual: Any
    weight: Tensor  # with the outputs first
    bias: Tensor | None
    groups: int
    is_transposed: bool

    def stored(self, weight: Tensor) -> Tensor:
        """In the order that the node takes."""
        return weight.transpose(0, 1).contiguous() if self.is_transposed else weight

    def run(self, source: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
        changes = {"inputs": [source], "weight": self.stored(weight), "bias": bias}
        return self.node.target(
            **{**self.node.kwargs, **changes, **({} if residual is None else {"residual": residual})}
        )


def _is_plain(node: Any) -> bool:
    if engine.kind(node) not in KINDS or "border" in node.kwargs:
        return False
    return engine.kind(node) != "transposed_conv" or max(node.kwargs["groups"], *node.kwargs["dilation"]) == 1


def layer_of(node: fx.Node) -> Layer | None:
    if not _is_plain(node) or "statistics" in node.kwargs:
        return None
    fields, is_transposed = nodes.arguments(node), engine.kind(node) == "transposed_conv"
    weight = fields["weight"].transpose(0, 1) if is_transposed else fields["weight"]
    if weight.dtype != torch.float32 or not 0 < weight.numel() <= LONGEST_SUM * len(weight):
        return None
    others = fields.get("bias"), fields.get("groups", 1), is_transposed
    return Layer(node, engine.source(node), fields.get("residual"), weight, *others)


def layers_of(graph: fx.Graph) -> list[Layer]:
    return [layer for node in graph.nodes if (layer := layer_of(node)) is not None]


def fold_into_weights(graph: fx.Graph) -> None:
    """An int8 layer is made of float32 weights, and its epilogue has no batch norm."""
    for node in graph.nodes:
        if not (_is_plain(node) or engine.kind(node) == "affine"):
            continue
        fields = dict(node.kwargs)
        if "weight" in fields:
            fields["weight"] = fields["weight"].float()
        if "statistics" in fields:
            mean, variance = fields.pop("statistics")
            fields["scale"] = fields.get("scale", 1) * (variance.double() + fields.pop("epsilon")).rsqrt()
            fields["bias"] = ((fields.get("bias", 0) - mean) * fields["scale"] + fields.pop("shift", 0)).float()
        if "scale" in fields and "weight" in fields:
            trailing = fields["weight"].dim() - 1 - (engine.kind(node) == "transposed_conv")
            fields["weight"] = (fields["weight"] * fields.pop("scale").view(-1, *[1] * trailing)).float()
        elif "scale" in fields:
            fields["scale"] = fields["scale"].float()
        node.kwargs = fields
