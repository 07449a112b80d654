"""Marks the nodes whose products the engine may round to int16. The late passes hand the mark on."""

from typing import Any

from torch import fx

PRECISIONS = ("float32", "int16")
ROUNDABLE_STEPS = ("conv", "linear", "transposed_conv", "attention")


def check_precision(action: str, precision: Any) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(
            f"{action}: precision must be 'float32' or 'int16', got {precision!r}. For int8, use quantize."
        )


def set_precision(graph: fx.Graph, precision: str) -> None:
    for node in graph.nodes:
        node.meta["int16"] = precision == "int16"
