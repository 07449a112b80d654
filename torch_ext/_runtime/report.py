"""Says what was fused, what was left to PyTorch, and why."""

from collections import Counter
from dataclasses import dataclass, field

from torch import fx

from torch_ext import _torch_compat as compat
from torch_ext._fx import aliases, nodes
from torch_ext._fx.errors import FallbackError
from torch_ext._fx.facts import facts
from torch_ext._ir import engine

COST_OF_AN_ELEMENT = 16  # multiply-adds take about as long as a pass over memory does for one float
VIEWS = ("reshape", "permute", "slice", "select", "expand")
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
    """In multiply-adds, with COST_OF_AN_ELEMENT for each element that another operator makes."""

    ours: int = 0
    costs: Counter[tuple[str, str]] = field(default_factory=Counter)  # PyTorch's, by operator and by why it was left
    layers: dict[str, str] = field(default_factory=dict)  # whose multiply-adds PyTorch does, and why
    has_our_layers: bool = False

    def add(self, other: "Work", times: int = 1) -> None:
        self.ours += other.ours * times
        self.costs.update({key: cost * times for key, cost in other.costs.items()})
        self.layers |= other.layers

    def add_left(self, layer: str, operator: str, cause: str, multiply_adds: int, cost: int) -> None:
        self.costs[operator, cause] += cost
        if multiply_adds:
            self.layers.setdefault(layer, cause)

    def refuse_layers(self) -> None:
        for layer, cause in self.layers.items():
            raise FallbackError(layer, cause)

    def headline(self) -> str:
        """Two lines."""
        total = max(1, self.ours + self.costs.total())
        rest = [
            f"{name}, about {cost / total:.0%} of all work ({reason})"
            for (name, reason), cost in (+self.costs).most_common(2)
        ]
        return (
            f"{self.ours / total:.0%} of the model's work runs on torch_ext.\n"
            f"Costliest in PyTorch: {'; '.join(rest) or 'nothing'}."
        )


def does_work(node: fx.Node) -> bool:
    schema = compat.schema_of(node.target)
    return schema is not None and any(
        str(value.type) in ("Tensor", "List[Tensor]") and (value.alias_info is None or value.alias_info.is_write)
        for value in schema.returns
    )


def _why_left(node: fx.Node) -> tuple[str, str]:
    return nodes.packet(node).__name__, facts(node).left or "we have no kernel for it"


def work_of(graph: fx.Graph, prefix: str) -> Work:
    work = Work()
    for node in graph.nodes:
        count, elements = facts(node).multiply_adds, COST_OF_AN_ELEMENT * facts(node).elements
        if nodes.is_ours(node):
            work.ours += count + (0 if engine.kind(node) in VIEWS else elements)
            work.has_our_layers |= count > 0
        elif does_work(node):
            work.add_left(nodes.layer_path(prefix, node), *_why_left(node), count, count + elements)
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
    left = Counter(_why_left(node) for node in graph.nodes if does_work(node) and not nodes.is_ours(node))
    precision = ", in int16 where that is faster" if rounds and any(facts(node).int16 for node in graph.nodes) else ""
    lines = [f"{name or 'The model'} runs as one graph, for {accepts}.", f"  On torch_ext{precision}:"]
    ours = [node for node in graph.nodes if nodes.is_ours(node) and not aliases.parents(node)]
    for node in filter(_label, ours):
        error = "" if facts(node).error is None else f", error {facts(node).error:.2%}"
        fused = " + ".join([_label(node), *facts(node).fused])
        lines.append(f"    {nodes.layer_path(prefix, node) or '(top level)'}: {fused}{error}")
    if glue := Counter(str(engine.kind(node)) for node in ours if not _label(node)):
        lines.append(f"    Between those: {', '.join(f'{count} x {kind}' for kind, count in glue.items())}")
    if left:
        lines += ["  Left to PyTorch:", *(f"    {count} x {op}: {reason}" for (op, reason), count in left.items())]
    return lines
