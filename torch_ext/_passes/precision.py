"""Marks the nodes whose matrix multiplications the engine may round to int16. Later passes hand the mark on."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine

aten = torch.ops.aten
PRECISIONS = ("float32", "int16", "int8")
ROUNDABLE = ("conv", "linear", "transposed_conv", "attention")
MOST_PACKED_BYTES = 48 << 20  # of a graph's linear layers, beside the model's own


class Quantizer(Protocol):
    def finish(self, graph: fx.Graph) -> tuple[fx.Graph, Callable[..., Any] | None]:
        """Takes a graph whose constants are folded. Gives it finished and, while it calibrates, its runner."""

    def calibrated_weights(self, submodules: Any) -> dict[str, int] | None:
        """Their checksums, by path."""


Precision = str | Quantizer


def check_precision(action: str, precision: Any) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"{action}: precision must be 'float32', 'int16' or 'int8', got {precision!r}")


def mark_int16(graph: fx.Graph) -> None:
    """In float32, the marks are dropped from the finished programs."""
    for node in graph.nodes:
        facts(node).int16 = not may_round_an_offset(node)


def may_round_an_offset(node: fx.Node) -> bool:
    """True for a layer between the caller's tensor and a norm, which would leave only the error of an offset there."""
    is_normalized = any(nodes.packet(user) in (aten.group_norm, aten.instance_norm) for user in node.users)
    return is_normalized and engine.kind(node) is not None and getattr(engine.source(node), "op", "") == "placeholder"


def leave_large_models_unpacked(graph: fx.Graph) -> None:
    """For a graph that runs beside the model's own weights, whose memory a packed copy would double."""
    layers = [node for node in graph.nodes if engine.kind(node) == "linear"]
    if sum(nodes.arguments(node)["weight"].nbytes for node in layers) > MOST_PACKED_BYTES:
        for node in layers:
            nodes.update(node, unpacked=True)
