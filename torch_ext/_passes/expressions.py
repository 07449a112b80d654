"""Fuses elementwise nodes into one expression, which reads and writes memory once."""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._ir import engine

MOST_TOKENS = 31  # they then need no deeper stack than the engine has
MOST_TENSORS = 8
# Other dtypes round or wrap where they are stored.
UNCHANGED_BY_STORING = (torch.float32, torch.int64, torch.bool)


def _inlined(node: fx.Node, source: fx.Node) -> list[Any] | None:
    if engine.kind(source) != "elementwise" or nodes.dtype(source) not in UNCHANGED_BY_STORING:
        return None
    outer, inner = (nodes.arguments(each)["expression"] for each in (node, source))
    is_repeated = sum(token is source for token in outer) > 1 or nodes.shape(source) not in (nodes.shape(node), ())
    if len(source.users) > 1 or is_repeated:
        return None
    tokens = [each for token in outer for each in (inner if token is source else [token])]
    tensors = {id(token) for token in tokens if isinstance(token, Tensor | fx.Node)}
    return tokens if len(tokens) <= MOST_TOKENS and len(tensors) <= MOST_TENSORS else None


def _fuse(node: fx.Node) -> None:
    for source in node.all_input_nodes:
        if (tokens := _inlined(node, source)) is not None:
            nodes.update(node, expression=tokens)
            node.graph.erase_node(source)


RULES: nodes.Rules = {engine.Operator("elementwise"): _fuse}
