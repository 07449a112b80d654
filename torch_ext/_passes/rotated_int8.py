"""Rounds the weights of linear layers and embeddings to int8, with no calibration. docs/int8.md explains the method."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._fx.layouts import identity_of
from torch_ext._fx.nodes import require
from torch_ext._ir import engine

aten = torch.ops.aten
BLOCK = 64
GROUPS, GROUP_NORM = 4, 237.9  # those of ByteGroups in csrc/kernels/formats.h, less the 2 that rounding can add
NARROWEST, WIDEST = 16, 65_536  # padding would make a narrower row larger than its floats; a wider one could overflow
SMALLEST_TABLE = 1 << 15  # elements; smaller embeddings, such as biases by distance, are not worth their error
CHUNK = 1 << 18  # elements that are rounded at a time, inside the cache


def rotation() -> Tensor:
    """The orthonormal matrix that each block of a row is multiplied by: signs, and then Hadamard's transform."""
    signs = torch.tensor([(-1) ** (i & i >> 3 & 7).bit_count() for i in range(BLOCK)])
    hadamard = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)])
    return (signs[:, None] * hadamard).to(torch.float32) / 8


def rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The rotated rows in int8, and a scale for each."""
    matrix, integers, scales = rotation(), [], []
    for rows in weight.split(max(1, CHUNK // weight.size(1))):
        rotated = (F.pad(rows.float(), (0, -rows.size(1) % BLOCK)).reshape(-1, BLOCK) @ matrix).view(len(rows), -1)
        scale = (rotated.abs().amax(1, keepdim=True) / 127).clamp(min=1e-36)
        norm = rotated.div_(scale).square().view(len(rows), -1, BLOCK // GROUPS, GROUPS).sum(2).amax((1, 2)).sqrt()
        excess = (norm[:, None] / GROUP_NORM).clamp(min=1)
        scales.append((scale * excess).flatten())
        integers.append(rotated.div_(excess).round_().to(torch.int8))
    return torch.cat(integers), torch.cat(scales)


def can_round(node: fx.Node) -> bool:
    """A linear layer on four dimensions has become a 1x1 convolution."""
    is_linear = engine.kind(node) == "linear" or (engine.kind(node) == "conv" and facts(node).linear)
    fields = nodes.arguments(node)
    is_padded = any(fields.get("padding", ())) or "border" in fields
    return is_linear and not is_padded and _fits(fields["weight"].flatten(1))


def _fits(weight: Any) -> bool:
    is_matrix = (
        isinstance(weight, Tensor) and engine.is_supported(weight) and weight.is_floating_point() and weight.dim() == 2
    )
    return is_matrix and len(weight) > 0 and NARROWEST <= weight.size(1) <= WIDEST


class _Rounder:
    def __init__(self) -> None:
        self._known: dict[Any, tuple[Tensor, Tensor, Tensor]] = {}  # an output head is often tied to the embedding

    def _rounded(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if (key := identity_of(weight)) not in self._known:
            self._known[key] = *rounded(weight), weight
        integers, scale, _ = self._known[key]
        require(scale.isfinite().all(), "its weights are not finite")
        return integers, scale

    def linear(self, node: fx.Node) -> None:
        if not facts(node).rotated or not can_round(node):
            return
        fields = {name: x for name, x in node.kwargs.items() if name not in ("stride", "padding", "dilation", "groups")}
        weight = nodes.arguments(node)["weight"].flatten(1)
        integers, scale = self._rounded(weight)
        source = engine.source(node)
        if nodes.calls(source, aten.mul.Tensor) and len(source.all_input_nodes) == 2:  # a gated product has long tails
            fields["int16_input"] = True
        axis, node.target = 1 if engine.kind(node) == "conv" else -1, engine.Operator("rotated_linear")
        node.kwargs = {**fields, "weight": integers, "weight_scale": scale, "axis": axis, "depth": weight.size(1)}  # type: ignore[dict-item]

    def embedding(self, node: fx.Node) -> fx.Node | None:
        """The rows that are looked up are rotated back."""
        table, ids = nodes.arguments(node)["weight"], node.kwargs["indices"]
        if (
            not facts(node).rotated
            or not _fits(table)
            or table.numel() < SMALLEST_TABLE
            or not nodes.has_sure_rank(node)
        ):
            return None
        (integers, scale), lead = self._rounded(table), nodes.shape(node)[:-1]

        def add(target: Any, *args: Any, last: tuple[int, ...], dtype: Any = torch.float32) -> fx.Node:
            made = nodes.add_helper(node, target, *args, sizes=(*lead, *last), of=node)
            return describe(made, made, dtype=dtype)

        padded, blocks = integers.shape[1:], (integers.size(1) // BLOCK, BLOCK)
        rows = add(aten.embedding.default, integers, ids, last=padded, dtype=torch.int8)
        rows = add(aten.mul.Tensor, rows, add(aten.embedding.default, scale[:, None], ids, last=(1,)), last=padded)
        rows = add(aten.unflatten.int, rows, -1, list(blocks), last=blocks)
        back = engine.add(node, "linear", [rows], (*lead, *blocks), weight=rotation())
        describe(back, back, dtype=torch.float32, int16=False, channels_last=False)
        rows = add(
            aten.slice.Tensor,
            add(aten.flatten.using_ints, back, -2, -1, last=padded),
            -1,
            0,
            table.size(1),
            last=table.shape[1:],
        )
        if table.dtype == torch.float32:
            return rows
        return add(aten.to.dtype, rows, table.dtype, last=table.shape[1:], dtype=table.dtype)


def round_weights(graph: fx.Graph) -> None:
    rounder = _Rounder()
    layers = dict.fromkeys(map(engine.Operator, ("linear", "conv")), rounder.linear)
    nodes.apply_rules(graph, {**layers, aten.embedding.default: rounder.embedding})
