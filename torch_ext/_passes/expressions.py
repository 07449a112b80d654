"""Fuses elementwise nodes into one expression, which reads and writes memory once."""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._ir import engine
from torch_ext._lowering.elementwise import activation_token

MOST_TOKENS = 31  # they then need no deeper stack than the engine has
MOST_TENSORS = 8
# Other dtypes round or wrap where they are stored.
UNCHANGED_BY_STORING = (torch.float32, torch.int64, torch.bool)


def _tokens(node: fx.Node) -> list[Any] | None:
    """Of an expression, or of an `affine` node that only gates, adds and activates floats."""
    fields = nodes.arguments(node)
    if engine.kind(node) != "affine":
        return fields["expression"] if engine.kind(node) == "elementwise" else None
    if not fields.keys() <= {"inputs", "axis", "gate", "residual", "activation"} or len(fields["inputs"]) > 1:
        return None
    tokens = list(fields["inputs"])
    tokens += [fields["gate"], "multiply"] if "gate" in fields else []
    tokens += [fields["residual"], "add"] if "residual" in fields else []
    return tokens + ([activation_token(fields["activation"])] if "activation" in fields else [])


def _inlined(node: fx.Node, source: fx.Node) -> list[Any] | None:
    outer, inner = _tokens(node), _tokens(source)
    if outer is None or inner is None or nodes.dtype(source) not in UNCHANGED_BY_STORING:
        return None
    is_repeated = sum(token is source for token in outer) > 1 or nodes.shape(source) not in (nodes.shape(node), ())
    if len(source.users) > 1 or is_repeated:
        return None
    tokens = [each for token in outer for each in (inner if token is source else [token])]
    tensors = {id(token) for token in tokens if isinstance(token, Tensor | fx.Node)}
    return tokens if len(tokens) <= MOST_TOKENS and len(tensors) <= MOST_TENSORS else None


def _fuse(node: fx.Node) -> None:
    for source in node.all_input_nodes:
        if (tokens := _inlined(node, source)) is not None:
            node.target = engine.Operator("elementwise")
            node.kwargs = {"inputs": [], "expression": tokens, "dtype": nodes.dtype(node)}
            node.graph.erase_node(source)


def _fuse_sum(node: fx.Node) -> None:
    """Without a residual, an `affine` node had better join the 1x1 convolution that may follow it."""
    if "residual" in node.kwargs:
        _fuse(node)


RULES: nodes.Rules = {engine.Operator("elementwise"): _fuse, engine.Operator("affine"): _fuse_sum}
