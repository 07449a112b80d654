"""Removes the copies and casts that change no value. `isolate` has pinned those that anything could notice."""

from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._lowering.elementwise import CASTS

aten = torch.ops.aten


def drop_cast(node: fx.Node) -> Any:
    source, values = nodes.first_input(node), node.kwargs
    nodes.require(
        nodes.dtype(source) == nodes.dtype(node) and not values.get("copy"), "it changes the dtype, or copies"
    )
    nodes.require(str(values.get("device") or "cpu") == "cpu", "it leaves the CPU")
    keeps_any = values.get("dtype") is None and "other" not in values
    is_sure = nodes.has_sure_dtype(node) and nodes.has_sure_dtype(source)
    nodes.require(keeps_any or is_sure, "an input of another dtype would need it")
    return source


def _drop_clone(node: fx.Node) -> Any:
    source = nodes.first_input(node)
    return source if nodes.is_ours(source) and len(source.users) == 1 else None


def _as_reshape(node: fx.Node) -> fx.Node:
    """Layouts are about to change, and a view takes only some."""
    return nodes.add(node, aten.reshape.default, *node.kwargs.values())


RULES: nodes.Rules = {
    **dict.fromkeys(CASTS, drop_cast),
    aten.contiguous.default: nodes.first_input,
    aten.clone.default: _drop_clone,
    aten.view.default: _as_reshape,
    aten._unsafe_view.default: _as_reshape,
    aten.view_as.default: lambda node: nodes.add(node, aten.reshape_as.default, *node.kwargs.values()),
}
