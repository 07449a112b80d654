"""Says what was fused, what was left to PyTorch, and why."""

from collections import Counter
from dataclasses import dataclass, field

from torch import fx

from torch_ext import _torch_compat as compat
from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine

COST_OF_AN_ELEMENT = 16  # multiply-adds take about as long as a pass over memory does for one float
OPERATORS = {
    **{"conv": "fused_conv2d", "linear": "fused_linear", "transposed_conv": "fused_conv_transpose2d"},
    **{"int8_conv": "quantized_conv2d", "int8_linear": "quantized_linear", "affine": "fused_elementwise"},
    **{
        "rotated_linear": "int8_linear",
        "int8_transposed_conv": "quantized_transposed_conv",
        "global_avg_pool": "global_avg_pool2d",
    },
}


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
    schema = compat.schema_of(node.target)
    return schema is not None and any(
        str(value.type) in ("Tensor", "List[Tensor]") and (value.alias_info is None or value.alias_info.is_write)
        for value in schema.returns
    )


def _why_left(node: fx.Node) -> tuple[str, str]:
    return nodes.packet(node).__name__, facts(node).left or "we have no kernel for it"


def work_of(graph: fx.Graph) -> Work:
    work = Work()
    for node in graph.nodes:
        products = facts(node).multiply_adds
        if nodes.is_ours(node):
            work.ours += products
        elif _does_work(node):
            work.theirs += products
            work.costs[_why_left(node)] += products + COST_OF_AN_ELEMENT * facts(node).elements
    return work


def _label(node: fx.Node) -> str:
    """A layer goes by the name of the operator that does the same on its own. Glue has none."""
    kind = engine.kind(node) or ""
    return (
        nodes.label(node)
        if len(nodes.shape(node)) > 4 and "conv" in kind and "int8" not in kind
        else OPERATORS.get(kind) or nodes.label(node)
    )


def describe(name: str, graph: fx.Graph, accepts: str, rounds: bool, prefix: str = "") -> list[str]:
    """Of a finished graph. `prefix` completes the paths of the graph's layers."""
    left = Counter(_why_left(node) for node in graph.nodes if _does_work(node) and not nodes.is_ours(node))
    precision = ", in int16 where that is faster" if rounds and any(facts(node).int16 for node in graph.nodes) else ""
    lines = [f"{name or 'The model'} runs as one graph, for {accepts}.", f"  On torch_ext{precision}:"]
    ours = list(filter(nodes.is_ours, graph.nodes))
    for node in filter(_label, ours):
        error = "" if facts(node).error is None else f", error {facts(node).error:.2%}"
        fused = " + ".join([_label(node), *facts(node).fused])
        lines.append(f"    {nodes.layer_path(prefix, node) or '(top level)'}: {fused}{error}")
    if glue := Counter(str(engine.kind(node)) for node in ours if not _label(node)):
        lines.append(f"    Between those: {', '.join(f'{count} x {kind}' for kind, count in glue.items())}")
    if left:
        lines += ["  Left to PyTorch:", *(f"    {count} x {op}: {reason}" for (op, reason), count in left.items())]
    return lines
