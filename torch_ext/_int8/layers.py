"""The nodes that have an int8 form: our 2-D operators, and steps of the engine for volumes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._library import ops
from torch_ext._passes import epilogues, nodes, steps, volumes
from torch_ext._passes.activations import ACTIVATIONS

aten = torch.ops.aten
OPERATORS = (ops.fused_conv2d, ops.fused_linear)
VOLUME_LAYERS = (aten.conv3d.default, aten.conv3d.padding, aten.conv_transpose3d.input)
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
        changes = {"inputs" if "inputs" in self.node.kwargs else "input": source, "weight": self.stored(weight)}
        changes |= {"bias": bias} | ({} if residual is None else {"residual": residual})
        return self.node.target(**{**self.node.kwargs, **changes})


def _terms(node: fx.Node) -> dict[str, Any] | None:
    if nodes.packet(node) in OPERATORS:
        return {**node.kwargs, "is_transposed": False}
    kind, fields = steps.step_of(node) or ("", {})
    if kind not in ("conv", "transposed_conv") or "border" in fields:
        return None
    if kind == "transposed_conv" and max([*fields.get("groups", ()), *fields.get("dilation", ()), 1]) > 1:
        return None
    terms = {name: items[0] for name, items in fields.items()}
    return terms | {"input": terms["inputs"], "is_transposed": kind == "transposed_conv"}


def layer_of(node: fx.Node) -> Layer | None:
    if nodes.dtype(node) != torch.float32 or (terms := _terms(node)) is None:
        return None
    weight = terms["weight"].transpose(0, 1) if terms["is_transposed"] else terms["weight"]
    if not 0 < weight.numel() <= LONGEST_SUM * len(weight):
        return None
    others = terms.get("bias"), terms.get("groups", 1), terms["is_transposed"]
    return Layer(node, terms["input"], terms.get("residual"), weight, *others)


def layers_of(graph: fx.Graph) -> list[Layer]:
    return [layer for node in graph.nodes if (layer := layer_of(node)) is not None]


def _fold_statistics(node: fx.Node) -> None:
    kind, fields = steps.step_of(node) or ("", {})
    if "statistics" not in fields or (kind == "transposed_conv" and fields["groups"] != [1]):
        return
    (weight,), (mean, variance) = fields["weight"], fields.pop("statistics")
    scale = fields.pop("scale", [1])[0] * (variance.double() + fields.pop("epsilon")[0]).rsqrt()
    bias = (fields.get("bias", [0])[0] - mean) * scale + fields.pop("shift", [0])[0]
    weight = weight * (scale.view(-1, 1, 1, 1) if kind == "transposed_conv" else scale.view(-1, 1, 1, 1, 1))
    node.kwargs = {**fields, "weight": weight.float(), "bias": bias.float(), "kind": kind}


def lower_volumes(graph: fx.Graph) -> None:
    """Ahead of the late passes, and with their batch norms folded."""

    def join(node: fx.Node) -> Any:
        source = nodes.first_input(node)
        is_open = epilogues.is_open(source, node, ("conv", "transposed_conv"), "statistics")
        if (
            is_open
            and source.target is steps.engine_step
            and (joined := epilogues.RULES[node.target](node)) is not None
        ):
            _fold_statistics(joined)
            return joined
        return None

    rules = {target: volumes.RULES[target] for target in VOLUME_LAYERS}
    nodes.apply_rules(graph, rules | dict.fromkeys([aten.batch_norm.default, *ACTIVATIONS], join))
