"""Lets a `state_dict` decide each layer's precision, since the data that it was made with decided them.

Its metadata lists the version of the rules, the precision of what is no layer, and then that of each layer. Metadata
without that list means the rules of format version 1. Where all metadata was dropped, the weights' dtypes tell.
"""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._capture.capture import Capture
from torch_ext._capture.process import for_inference
from torch_ext._int8.layers import OPERATORS, VOLUME_LAYERS, layer_of, layers_of
from torch_ext._int8.plan import Version1Plan
from torch_ext._int8.ranges import Summary
from torch_ext._int8.recipe import Recipe, mark_kept
from torch_ext._int8.rewrite import Int8Rewriter
from torch_ext._passes import nodes
from torch_ext._runtime.build import graph_module
from torch_ext._runtime.emit import buffer_prefix
from torch_ext._runtime.format import FORMAT_VERSION
from torch_ext._runtime.migration import rename_version_1
from torch_ext._runtime.modules import VERSION_1, OptimizedModule

CODES = ("float32", "int16", "int8")


def _hollow(graph: fx.Graph) -> fx.Graph:
    """A copy whose layers' weights take no memory. One that something else reads too is a buffer anyway."""
    result = nodes.copy_of(graph)
    layers = [node for node in result.nodes if layer_of(node) is not None or node.target in VOLUME_LAYERS]
    others = {id(value) for node in set(result.nodes) - set(layers) for value in node.kwargs.values()}
    hollow: dict[int, Tensor] = {}
    for node in layers:
        if isinstance(weight := node.kwargs["weight"], Tensor) and id(weight) not in others:
            nodes.update(node, weight=hollow.setdefault(id(weight), weight.new_zeros(()).expand(weight.shape)))
    return result


class Blueprint:
    """No saved file holds it."""

    def __init__(self, name: str, part: Capture, kept: list[str]) -> None:
        self._name, self._kept = name, kept
        self._part = dataclasses.replace(part, model=torch.nn.Module(), graph=_hollow(part.graph))

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "Blueprint":
        return self

    def attach(self, module: OptimizedModule, prepared: fx.Graph, recipe: Recipe) -> None:
        chosen = [recipe.rest, *(recipe.precision_of(layer.node) for layer in layers_of(prepared))]
        module._precisions, module._blueprint = [FORMAT_VERSION, *map(CODES.index, chosen)], self

    def _guessed(self, state: dict[str, Any], prefix: str) -> list[int]:
        """Nothing tells int16 from float32, so the exact one is taken."""
        stems = {
            re.sub(r"^layer_|_\d+$", "", key.removeprefix(prefix))
            for key, value in state.items()
            if key.startswith(prefix) and getattr(value, "dtype", None) == torch.int8
        }
        layers = layers_of(Recipe(self._kept).prepared(self._part.graph, self._name))
        names = (re.sub(r"^layer_", "", f"{buffer_prefix(layer.node)}_weight") for layer in layers)
        return [FORMAT_VERSION, 0, *(CODES.index("int8" if name in stems else "float32") for name in names)]

    def _graph(self, codes: list[int]) -> fx.Graph | None:
        if codes == VERSION_1:
            graph = nodes.copy_of(self._part.graph)
            mark_kept(graph, self._name, self._kept)
            layers = [each.node for each in layers_of(graph) if nodes.packet(each.node) in OPERATORS]
            plan = Version1Plan(graph, [node for node in layers if not node.meta["kept"]])
            return Int8Rewriter(plan, lambda _: Summary()).run()
        recipe = Recipe(self._kept)
        graph = recipe.prepared(self._part.graph, self._name)
        keys = [None, *(layer.node.meta["key"] for layer in layers_of(graph))]
        if len(codes) != len(keys) + 1 or max(codes[1:]) >= len(CODES):
            return None
        recipe.precisions = {key: CODES[code] for key, code in zip(keys, codes[1:], strict=True)}
        recipe.rest = recipe.precisions.pop(None)
        recipe.summaries = {node.meta["key"]: Summary() for node in graph.nodes}
        return recipe.rewritten(graph)

    def _fitted(self, state: dict[str, Any], prefix: str, codes: list[int]) -> OptimizedModule | None:
        with for_inference():
            if (graph := self._graph(codes)) is None:
                return None
            module = graph_module(dataclasses.replace(self._part, graph=graph))
        module._precisions = codes
        if codes == VERSION_1 and not rename_version_1(state, prefix, module._buffers, module._literals):  # type: ignore[arg-type]
            return None
        return module if module._fits(state, prefix) else None

    def fitted(self, state: dict[str, Any], prefix: str, codes: list[int] | None) -> OptimizedModule | None:
        """A module, without weights yet, that the whole state fits. Old names in `state` are brought up to date."""
        if codes is not None:
            return self._fitted(state, prefix, codes)
        return self._fitted(state, prefix, self._guessed(state, prefix)) or self._fitted(state, prefix, VERSION_1)
