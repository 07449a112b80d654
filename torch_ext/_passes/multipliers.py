"""Splits a depthwise convolution with a channel multiplier into plain ones, whose kernel is faster."""

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir import engine

MULTIPLIERS = (2, 4)
FEWEST_CHANNELS = 16  # they must fill a vector
PER_OUTPUT = ("weight", "bias", "scale", "slopes")
FIELDS = {"inputs", "groups", "stride", "dilation", "padding", "activation", *PER_OUTPUT}


def _split(conv: fx.Node) -> fx.Node | None:
    fields, (batch, outputs, *sizes) = nodes.arguments(conv), nodes.shape(conv)
    groups, weight = fields["groups"], fields["weight"]
    if weight.size(1) != 1 or groups < FEWEST_CHANNELS or len(weight) / groups not in MULTIPLIERS:
        return None
    if not fields.keys() <= FIELDS or nodes.dtype(conv) != torch.float32:
        return None
    halves = []
    for first in range(2):
        own = {name: _every_other(fields[name], first) for name in PER_OUTPUT if name in fields}
        half = nodes.add(conv, conv.target, **{**fields, **own}, sizes=(batch, outputs // 2, *sizes))
        describe(half, half, multiply_adds=facts(conv).multiply_adds // 2, elements=facts(conv).elements // 2)
        halves.append(half)
    joined = engine.add(conv, "interleave", halves)
    for half in halves:
        nodes.apply(_split, half)
    return describe(joined, joined, multiply_adds=0, label="interleave_channels")


def _every_other(term: Tensor, first: int) -> Tensor:
    return term if len(term) == 1 else term[first::2].contiguous()  # PReLU may have one slope for all


RULES: nodes.Rules = {engine.Operator("conv"): _split}
