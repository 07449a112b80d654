"""Says what was fused, what was left to PyTorch, and why."""

from collections import Counter

import torch
from torch import fx

from torch_ext._graph import nodes
from torch_ext._graph.capture import Capture
from torch_ext._graph.join import joined

aten = torch.ops.aten
HAVE_KERNELS = (
    aten.conv1d,
    aten.conv2d,
    aten.conv_transpose1d,
    aten.conv_transpose2d,
    aten.linear,
    aten.matmul,
    aten.bmm,
    aten.max_pool2d,
    aten.avg_pool2d,
    aten.adaptive_avg_pool2d,
)
FUSABLE = (aten.batch_norm, aten.add, aten.mul, aten.cat, aten.pad, aten.constant_pad_nd, *nodes.ACTIVATIONS)


def _reason(node: fx.Node) -> str:
    kind, dtype = nodes.packet(node), nodes.dtype(node)
    if kind in (*HAVE_KERNELS, *FUSABLE) and dtype != torch.float32:
        return f"its dtype is {str(dtype).removeprefix('torch.')}"
    if kind in HAVE_KERNELS:
        return "our operator does not take these arguments"
    return "there is no layer beside it that it can join" if kind in FUSABLE else "we have no kernel for it"


def _does_work(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and any(
        str(value.type) == "Tensor" and value.alias_info is None for value in schema.returns
    )


def describe(name: str, capture: Capture) -> list[str]:
    graph = joined(capture.graph)
    ours = [node for node in graph.nodes if nodes.is_ours(node)]
    left = Counter(
        (nodes.packet(node).__name__, _reason(node))
        for node in graph.nodes
        if _does_work(node) and not nodes.is_ours(node)
    )
    lines = [f"{name or 'The model'} runs as one graph, for {capture.rules.description}.", "  On torch_ext:"]
    for node in ours:
        steps = " + ".join([nodes.packet(node).__name__, *node.meta.get("fused", ())])
        error = f", error {node.meta['error']:.2%}" if "error" in node.meta else ""
        lines.append(f"    {layer_name(name, node) or '(top level)'}: {steps}{error}")
    if left:
        lines += ["  Left to PyTorch:", *(f"    {count} x {op}: {reason}" for (op, reason), count in left.items())]
    return lines


def layer_name(part: str, node: fx.Node) -> str:
    return ".".join(filter(None, [part, node.meta.get("layer")]))
