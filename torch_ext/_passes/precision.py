"""Marks the nodes whose products the engine may round to int16. The late passes hand the mark on."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx

from torch_ext._passes import nodes

aten = torch.ops.aten
PRECISIONS = ("float32", "int16")
ROUNDABLE_STEPS = ("conv", "linear", "transposed_conv", "attention")


class Quantizer(Protocol):
    def finish(self, graph: fx.Graph) -> tuple[fx.Graph, Callable[..., Any] | None]:
        """The graph to run after the passes and, while it calibrates, a function that runs it."""


Precision = str | Quantizer


def check_precision(action: str, precision: Any) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(
            f"{action}: precision must be 'float32' or 'int16', got {precision!r}. For int8, use quantize."
        )


def set_precision(graph: fx.Graph, precision: str) -> None:
    for node in graph.nodes:
        node.meta["int16"] = precision == "int16" and not may_round_an_offset(node)


def may_round_an_offset(node: fx.Node) -> bool:
    """True for a layer between the caller's tensor and a norm, which would leave only the error of an offset there."""
    is_normalized = any(nodes.packet(user) in (aten.group_norm, aten.instance_norm) for user in node.users)
    return is_normalized and getattr(nodes.first_input(node), "op", "") == "placeholder"
