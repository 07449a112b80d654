"""Takes the constants out of a finished graph, and names each after the layer that reads it."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext import _torch_compat as compat
from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._fx.layouts import identity_of
from torch_ext._ir import engine
from torch_ext._runtime.partitions import with_programs
from torch_ext._runtime.weights import forget_packings_when_freed


@dataclass(frozen=True)
class Buffer:
    """It stands for a constant among a node's arguments."""

    index: int
    name: str
    is_dense: bool


def unused_name(layer: str, role: str, taken: Any) -> str:
    name = re.sub(r"\W", "_", "_".join(filter(None, [layer, role])))
    name = name if name[0].isalpha() else f"layer_{name}"
    while name in taken or hasattr(torch.nn.Module, name):
        name = f"{name}_{len(taken)}"
    return name


def _storage(tensor: Tensor) -> int:
    return compat.storage_address(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)


def with_buffers(finished: fx.Graph, to_be_saved: bool) -> tuple[fx.Graph, dict[str, Tensor]]:
    """A graph of programs, and its buffers. Those `to_be_saved` suit safetensors: they share no memory."""
    graph, tensors = nodes.copy_of(finished), dict[str, Tensor]()
    kept: dict[Any, Tensor] = {}
    buffers: dict[int, Buffer] = {}
    storages: set[int] = set()

    def keep(node: fx.Node, role: str, tensor: Tensor) -> Tensor:
        if (key := identity_of(tensor)) not in kept:
            is_dense = tensor.layout == torch.strided
            # A view would carry its whole base into every saved file.
            is_view = is_dense and tensor.untyped_storage().nbytes() != tensor.nbytes
            must_copy = is_view or tensor.is_inference() or (to_be_saved and _storage(tensor) in storages)
            own = tensor.clone() if must_copy else tensor.detach()
            own = kept[key] = own.contiguous() if to_be_saved and engine.kind(node) else own
            name = unused_name(facts(node).layer or "layer", role, tensors)
            buffers[id(own)], tensors[name] = Buffer(len(tensors), name, is_dense), own
            storages.add(_storage(own))
            forget_packings_when_freed(own)
        return kept[key]

    for node in graph.nodes:
        nodes.map_constants(node, lambda role, tensor: keep(node, role, tensor))  # noqa: B023
    for node in with_programs(graph).nodes:
        nodes.map_constants(node, lambda role, x: buffers.get(id(x)) or buffers[id(keep(node, role, x))])  # noqa: B023
    return graph, tensors
