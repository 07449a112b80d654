"""All that `quantize` has learnt of a model, filed under keys that a later capture of it gives again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine
from torch_ext._passes.pipeline import BEFORE_PRECISION, FOLDING, PRECISION, run_passes
from torch_ext._passes.precision import may_round_an_offset
from torch_ext._quantization import weights
from torch_ext._quantization.layers import Layer, fold_into_weights, layer_of, layers_of
from torch_ext._quantization.observers import Summary
from torch_ext._quantization.plan import Int8Plan, TrainedPlan
from torch_ext._quantization.rewrite import Int8Rewriter
from torch_ext._quantization.trained import is_trained

ROTATED = "rotated int8"  # as `precision="int8"` has it


def _keys_by_layers(graph: fx.Graph, operator_of: Callable[[fx.Node], Hashable]) -> dict[fx.Node, Hashable]:
    """A layer goes by its path, and any other node by the layers that it comes from. Equal keys share a range."""
    keys: dict[fx.Node, Hashable] = {}
    origins: dict[fx.Node, frozenset[Hashable]] = {}
    for node in graph.nodes:
        sources = frozenset().union(*(origins[each] for each in node.all_input_nodes if not nodes.is_size_query(each)))
        readers = tuple(facts(user).layer for user in node.users) if node.op == "placeholder" else ()
        layer = layer_of(node)
        if layer is not None:
            keys[node] = facts(node).layer, tuple(layer.weight.shape)
        else:
            keys[node] = facts(node).layer, operator_of(node), sources, readers, node.args[1:]
        origins[node] = sources if layer is None else frozenset([keys[node]])
    return keys


def mark_kept(graph: fx.Graph, path: str, kept: list[str]) -> None:
    for node in graph.nodes:
        facts(node).name = nodes.layer_path(path, node)
        facts(node).kept = any(f"{facts(node).name}.".startswith(f"{each}.") for each in kept)


def can_be_int8(layer: Layer, trained: bool) -> bool:
    if facts(layer.node).kept or not layer.weight.isfinite().all():
        return False
    return not trained or weights.recovered(layer) is not None


@dataclass
class Recipe:
    """Pickles of models that were quantized in place name this class."""

    kept: list[str]
    summaries: dict[Hashable, Summary] = field(default_factory=dict)
    precisions: dict[Hashable, str] = field(default_factory=dict)  # of layers
    rest: str = "int16"  # of all else that multiplies, such as attention, and of layers that calibration never met
    errors: dict[Hashable, float] = field(default_factory=dict)  # that each layer alone adds
    notes: list[str] = field(default_factory=list)
    checksums: dict[str, int] | None = None  # of the weights that were calibrated in place

    def without_int8(self) -> "Recipe":
        precisions = {key: "int16" if each == "int8" else each for key, each in self.precisions.items()}
        return replace(self, precisions=precisions, checksums={})

    def calibrated_weights(self, submodules: Any) -> dict[str, int] | None:
        return self.checksums

    def lowered(self, folded: fx.Graph) -> fx.Graph:
        fold_into_weights(graph := run_passes(nodes.copy_of(folded), after=FOLDING, until=BEFORE_PRECISION))
        return graph

    def operator_of(self, node: fx.Node) -> Hashable:
        return engine.kind(node) or str(nodes.packet(node) or node.op)

    def prepared(self, folded: fx.Graph, path: str | None) -> fx.Graph:
        """The graph that is calibrated, with a key on each node. `path` is None in place, where a model has many."""
        graph = self.lowered(folded)
        mark_kept(graph, path or "", self.kept)
        keys = (
            _keys_by_layers(graph, self.operator_of)
            if path is None
            else {node: (path, n) for n, node in enumerate(graph.nodes)}
        )
        for node, key in keys.items():
            facts(node).key = key
        return graph

    def precision_of(self, node: fx.Node) -> str:
        return "float32" if facts(node).kept else self.precisions.get(facts(node).key, self.rest)

    def rewriter(self, graph: fx.Graph) -> Int8Rewriter:
        """For a prepared graph."""
        trained = is_trained(graph)
        chosen = [layer for layer in layers_of(graph) if self.precision_of(layer.node) == "int8"]
        layers = [layer.node for layer in chosen if can_be_int8(layer, trained)]
        if trained:
            return Int8Rewriter(TrainedPlan(graph, layers), lambda _: Summary())
        plan = Int8Plan(graph, layers)
        # In place, a later graph may bring a layer its input by a way that calibration never took.
        if unknown := {node for node in plan.wanted() if facts(node).key not in self.summaries}:
            plan = Int8Plan(graph, [node for node in layers if unknown.isdisjoint(node.all_input_nodes)], unknown)
        return Int8Rewriter(plan, lambda node: self.summaries[facts(node).key])

    def rewritten(self, prepared: fx.Graph) -> fx.Graph:
        """A copy, with its precisions."""
        graph = nodes.copy_of(prepared)
        rewriter = self.rewriter(graph)
        for node in graph.nodes:
            facts(node).int16 = node not in rewriter.plan.layers and self.precision_of(node) != "float32"
            facts(node).rotated = self.precision_of(node) == ROTATED
            facts(node).int16 &= not may_round_an_offset(node)
            if node in rewriter.plan.layers and facts(node).key in self.errors:
                facts(node).error = self.errors[facts(node).key]
        return rewriter.run()

    def finished(self, prepared: fx.Graph) -> fx.Graph:
        return run_passes(self.rewritten(prepared), after=PRECISION)

    def finish(self, graph: fx.Graph) -> tuple[fx.Graph, None]:
        """For a graph that a model which was quantized in place has just captured."""
        return self.finished(self.prepared(graph, None)), None
