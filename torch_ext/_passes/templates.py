"""Drops the arguments that only lend a node their sizes or their dtype, since they would tie it to their layer."""

from functools import partial
from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._ir import engine
from torch_ext._lowering.views import sizes_of

aten = torch.ops.aten


def _with_sizes(target: Any, node: fx.Node) -> fx.Node:
    return nodes.add(node, target, node.kwargs["self"], sizes_of(node, node.kwargs["other"]))


def _cast(node: fx.Node) -> fx.Node | None:
    is_known = engine.is_supported(node.kwargs["other"])
    return nodes.add(node, aten.to.dtype, node.kwargs["self"], nodes.dtype(node)) if is_known else None


def _filled(target: Any, node: fx.Node) -> fx.Node | None:
    values = nodes.arguments(node)
    is_plain = values["layout"] in (None, torch.strided) and str(values["device"] or "cpu") == "cpu"
    if not is_plain or not engine.is_supported(node) or not nodes.has_sure_rank(values["self"]):
        return None
    sizes = values["size"] if "size" in values else sizes_of(node, values["self"])
    filler = [values["fill_value"]] if "fill_value" in values else []
    return nodes.add(node, target, sizes, *filler, dtype=nodes.dtype(node), device=torch.device("cpu"))


RULES: nodes.Rules = {
    aten.reshape_as.default: partial(_with_sizes, aten.reshape.default),
    aten.expand_as.default: partial(_with_sizes, aten.expand.default),
    aten.type_as.default: _cast,
    **{
        getattr(aten, form.format(name)).default: partial(_filled, getattr(aten, name).default)
        for name in ("zeros", "ones", "full")
        for form in ("{}_like", "new_{}")
    },
}
