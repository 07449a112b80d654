"""Gives the trial runs of a capture the same random numbers each time, and leaves the user's generator alone."""

import contextlib
from functools import cache
from typing import Any

import torch
from torch import fx

from torch_ext import _torch_compat as compat
from torch_ext._fx import nodes
from torch_ext._torch_compat import TorchDispatchMode

aten = torch.ops.aten
FILLS = {aten.rand_like.default: aten.uniform_.default, aten.randn_like.default: aten.normal_.default}


@cache
def _with_generator(operator: Any) -> Any:
    """The overload that takes the same arguments and a generator, if there is one."""

    def arguments(overload: Any) -> set[tuple[str, str]]:
        return {(each.name, str(each.type)) for each in compat.schema_of(overload).arguments}

    wanted = arguments(operator) | {("generator", "Optional[Generator]")}
    overloads = (getattr(operator.overloadpacket, name) for name in operator.overloadpacket.overloads())
    return next((overload for overload in overloads if arguments(overload) == wanted), None)


class seeded(TorchDispatchMode):
    """A mode belongs to its thread, as PyTorch's default generator does not."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FILLS:
            return FILLS[func](aten.empty_like.default(*args, **kwargs), generator=self._generator)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not is_random or any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        overload = _with_generator(func)
        return overload(*args, **kwargs | {"generator": self._generator}) if overload else func(*args, **kwargs)


def evaluate_seeded(graph: fx.Graph, inputs: Any, visit: Any = None) -> Any:
    """Only a graph that draws runs under the mode, since some operators lay their results out otherwise there."""
    with seeded() if any(map(nodes.draws, graph.nodes)) else contextlib.nullcontext():
        return nodes.evaluate(graph, inputs, visit)
