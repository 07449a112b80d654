"""All that `quantize` has learnt of a model, filed under keys that a later capture of it gives again."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from torch import fx

from torch_ext._int8 import weights
from torch_ext._int8.layers import Layer, layer_of, layers_of, lower_volumes
from torch_ext._int8.plan import Int8Plan, TrainedPlan
from torch_ext._int8.ranges import Summary
from torch_ext._int8.rewrite import Int8Rewriter
from torch_ext._int8.trained import is_trained
from torch_ext._passes import nodes
from torch_ext._passes.precision import may_round_an_offset
from torch_ext._passes.report import layer_name


def _keys_by_layers(graph: fx.Graph) -> dict[fx.Node, Hashable]:
    """A layer goes by its path, and any other node by the layers that it comes from. Equal keys share a range."""
    keys: dict[fx.Node, Hashable] = {}
    origins: dict[fx.Node, frozenset[Hashable]] = {}
    for node in graph.nodes:
        sources = frozenset().union(*(origins[each] for each in node.all_input_nodes if not nodes.is_size_query(each)))
        readers = tuple(user.meta.get("layer") for user in node.users) if node.op == "placeholder" else ()
        layer = layer_of(node)
        if layer is not None:
            keys[node] = node.meta["layer"], tuple(layer.weight.shape)
        else:
            operator = str(nodes.packet(node) or node.op)
            keys[node] = node.meta.get("layer"), operator, sources, readers, node.args[1:]
        origins[node] = sources if layer is None else frozenset([keys[node]])
    return keys


def mark_kept(graph: fx.Graph, part: str, kept: list[str]) -> None:
    for node in graph.nodes:
        node.meta["name"] = layer_name(part, node)
        node.meta["kept"] = any(f"{node.meta['name']}.".startswith(f"{path}.") for path in kept)


def can_be_int8(layer: Layer, trained: bool) -> bool:
    if layer.node.meta["kept"] or not layer.weight.isfinite().all():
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

    def prepared(self, graph: fx.Graph, part: str | None) -> fx.Graph:
        """A copy with a key on each node. `part` is None in place, where one model may have many graphs."""
        result = nodes.copy_of(graph)
        lower_volumes(result)
        mark_kept(result, part or "", self.kept)
        keys = _keys_by_layers(result) if part is None else {node: (part, n) for n, node in enumerate(result.nodes)}
        for node, key in keys.items():
            node.meta["key"] = key
        return result

    def precision_of(self, node: fx.Node) -> str:
        return "float32" if node.meta["kept"] else self.precisions.get(node.meta["key"], self.rest)

    def rewriter(self, graph: fx.Graph) -> Int8Rewriter:
        """For a prepared graph."""
        trained = is_trained(graph)
        chosen = [layer for layer in layers_of(graph) if self.precision_of(layer.node) == "int8"]
        layers = [layer.node for layer in chosen if can_be_int8(layer, trained)]
        if trained:
            return Int8Rewriter(TrainedPlan(graph, layers), lambda _: Summary())
        plan = Int8Plan(graph, layers)
        # In place, a later graph may bring a layer its input by a way that calibration never took.
        if unknown := {node for node in plan.wanted() if node.meta["key"] not in self.summaries}:
            plan = Int8Plan(graph, [node for node in layers if unknown.isdisjoint(node.all_input_nodes)], unknown)
        return Int8Rewriter(plan, lambda node: self.summaries[node.meta["key"]])

    def rewritten(self, graph: fx.Graph) -> fx.Graph:
        """Of a prepared graph, which is left as it is."""
        graph = nodes.copy_of(graph)
        rewriter = self.rewriter(graph)
        for node in graph.nodes:
            node.meta["int16"] = node not in rewriter.plan.layers and self.precision_of(node) != "float32"
            node.meta["int16"] &= not may_round_an_offset(node)
            if node in rewriter.plan.layers and node.meta["key"] in self.errors:
                node.meta["error"] = self.errors[node.meta["key"]]
        return rewriter.run()

    def finish(self, graph: fx.Graph) -> tuple[fx.Graph, None]:
        """For a graph that a model which was quantized in place has just captured."""
        return self.rewritten(self.prepared(graph, None)), None
