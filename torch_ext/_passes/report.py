"""Says what was fused, what was left to PyTorch, and why."""

from collections import Counter
from dataclasses import dataclass, field

from torch import fx

from torch_ext._passes import nodes

COST_OF_AN_ELEMENT = 16  # multiply-adds take about as long as a pass over memory does for one float


@dataclass
class Work:
    """Multiply-adds, and what PyTorch's share is likely to cost."""

    ours: int = 0
    theirs: int = 0
    costs: Counter[tuple[str, str]] = field(default_factory=Counter)  # by operator, and why it was left

    def add(self, other: "Work", times: int = 1) -> None:
        self.ours += other.ours * times
        self.theirs += other.theirs * times
        self.costs.update({key: cost * times for key, cost in other.costs.items()})

    def add_layer(self, layer: object, cause: str, multiply_adds: int) -> None:
        """One that PyTorch runs outside any graph."""
        self.theirs += multiply_adds
        self.costs[type(layer).__name__, cause] += multiply_adds

    def headline(self) -> str:
        """Two lines."""
        share = self.ours * 100 // max(1, self.ours + self.theirs)
        rest = [
            f"{name}, about {cost / (self.ours + self.costs.total()):.0%} of all work ({reason})"
            for (name, reason), cost in (+self.costs).most_common(2)
        ]
        return (
            f"{share}% of the multiply-adds run on torch_ext.\n"
            f"Costliest in PyTorch: {'; '.join(rest) or 'nothing that was captured'}."
        )


def _does_work(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and any(
        str(value.type) in ("Tensor", "List[Tensor]") and (value.alias_info is None or value.alias_info.is_write)
        for value in schema.returns
    )


def _why_left(node: fx.Node) -> tuple[str, str]:
    return nodes.packet(node).__name__, node.meta.get("left", "we have no kernel for it")


def work_of(graph: fx.Graph) -> Work:
    work = Work()
    for node in graph.nodes:
        products = node.meta.get("multiply_adds", 0)
        if nodes.is_ours(node):
            work.ours += products
        elif _does_work(node):
            work.theirs += products
            work.costs[_why_left(node)] += products + COST_OF_AN_ELEMENT * node.meta.get("elements", 0)
    return work


def describe(name: str, graph: fx.Graph, accepts: str, prefix: str = "") -> list[str]:
    """Of a joined graph. `prefix` completes the paths of the graph's layers."""
    left = Counter(_why_left(node) for node in graph.nodes if _does_work(node) and not nodes.is_ours(node))
    rounds = ", in int16 where that is faster" if any(node.meta.get("int16") for node in graph.nodes) else ""
    lines = [f"{name or 'The model'} runs as one graph, for {accepts}.", f"  On torch_ext{rounds}:"]
    for node in filter(nodes.is_ours, graph.nodes):
        steps = " + ".join([nodes.label(node), *node.meta.get("fused", ())])
        error = f", error {node.meta['error']:.2%}" if "error" in node.meta else ""
        lines.append(f"    {layer_name(prefix, node) or '(top level)'}: {steps}{error}")
    if left:
        lines += ["  Left to PyTorch:", *(f"    {count} x {op}: {reason}" for (op, reason), count in left.items())]
    return lines


def layer_name(part: str, node: fx.Node) -> str:
    return ".".join(filter(None, [part, node.meta.get("layer")]))
