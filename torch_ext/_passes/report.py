"""Says what was fused, what was left to PyTorch, and why."""

from collections import Counter

from torch import fx

from torch_ext._passes import nodes
from torch_ext._passes.join import joined


def _does_work(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and any(
        str(value.type) == "Tensor" and (value.alias_info is None or value.alias_info.is_write)
        for value in schema.returns
    )


def describe(name: str, graph: fx.Graph, accepts: str) -> list[str]:
    graph = joined(graph)
    left = Counter(
        (nodes.packet(node).__name__, node.meta.get("left", "we have no kernel for it"))
        for node in graph.nodes
        if _does_work(node) and not nodes.is_ours(node)
    )
    lines = [f"{name or 'The model'} runs as one graph, for {accepts}.", "  On torch_ext:"]
    for node in filter(nodes.is_ours, graph.nodes):
        steps = " + ".join([nodes.packet(node).__name__, *node.meta.get("fused", ())])
        error = f", error {node.meta['error']:.2%}" if "error" in node.meta else ""
        lines.append(f"    {layer_name(name, node) or '(top level)'}: {steps}{error}")
    if left:
        lines += ["  Left to PyTorch:", *(f"    {count} x {op}: {reason}" for (op, reason), count in left.items())]
    return lines


def layer_name(part: str, node: fx.Node) -> str:
    return ".".join(filter(None, [part, node.meta.get("layer")]))
