"""Brings a `state_dict` of format version 1 or 2, which holds no graph, up to date.

Its keys follow from the graph that those versions made. That graph is made again, takes the stored tensors by their
old names, and then goes through the remaining passes. A quantized model's metadata lists the version, the precision of
what is no layer, and then that of each layer. Metadata without that list means version 1. Where all metadata was
dropped, the weights' dtypes tell.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._frontend.process import for_inference
from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine
from torch_ext._legacy import version_1
from torch_ext._legacy.recipes import LAST_PASS, Version2Recipe, lowered_as_before
from torch_ext._passes.isolate import own
from torch_ext._passes.pipeline import BEFORE_PRECISION, PRECISION, run_passes
from torch_ext._quantization.layers import layers_of
from torch_ext._quantization.observers import Summary
from torch_ext._quantization.recipe import Recipe
from torch_ext._runtime.buffers import unused_name
from torch_ext._runtime.checks import checks_of
from torch_ext._runtime.copying_form import Compiled
from torch_ext._runtime.optimized import GRAPH_KEY, OptimizedModule, as_tensor
from torch_ext._runtime.stored_graph import stored

CODES = ("float32", "int16", "int8")
LARGEST_KEPT = 4096  # elements of a weight whose values a pass may look at

# The fields of an operator in their old order, with their old names.
FLOAT_LAYER = {name: name for name in ("weight", "bias", "statistics", "scale", "shift")}
AFFINE = {"qparams": "ranges", "scale": "scale", "bias": "shift", "output_qparams": "output_range"}
INT8_STEP = {
    "qparams": "ranges",
    "weight": "weight",
    "scale": "scale",
    "bias": "bias",
    "output_qparams": "output_range",
}


def _old_arguments(node: fx.Node) -> list[tuple[str, Any]]:
    kind, fields = engine.kind(node), nodes.arguments(node)
    if kind is None:
        return list(fields.items()) or [
            ("output" if node.op == "output" or node.target is own else "constant", node.args)
        ]
    if kind in ("int8_conv", "int8_linear") and (kind == "int8_linear" or len(nodes.shape(node)) == 4):
        source, *residual = fields["qparams"]
        terms = [("weight", fields["weight"]), ("weight_scale", fields["scale"]), ("bias", fields["bias"])]
        return [
            ("input_range", source),
            *terms,
            ("output_range", fields.get("output_qparams")),
            ("residual_range", residual),
        ]
    names = INT8_STEP if "int8" in kind else AFFINE if kind == "affine" else FLOAT_LAYER | {"qparams": "input_range"}
    return [(old, fields.get(new)) for new, old in names.items()]


def _old_buffers(graph: fx.Graph) -> dict[str, Tensor]:
    buffers: dict[str, Tensor] = {}
    named: set[int] = set()
    for node in graph.nodes:
        for role, value in _old_arguments(node):
            for leaf in nodes.leaves(value):
                if isinstance(leaf, Tensor) and id(leaf) not in named:
                    named.add(id(leaf))
                    buffers[unused_name("" if role == "output" else facts(node).layer or "layer", role, buffers)] = leaf
    return buffers


def _hollow(folded: fx.Graph, literals: set[int]) -> fx.Graph:
    """A copy whose large weights take no memory."""
    graph, hollow = nodes.copy_of(folded), dict[int, Tensor]()

    def emptied(_: str, x: Tensor) -> Tensor:
        is_kept = (
            id(x) in literals or x.numel() <= LARGEST_KEPT or not x.is_floating_point() or x.layout != torch.strided
        )
        return x if is_kept else hollow.setdefault(id(x), x.new_ones(()).expand(x.shape))

    for node in graph.nodes:
        nodes.map_constants(node, emptied)
        facts(node).last_write = None
    return graph


class _Migration:
    """No saved file holds it."""

    def __init__(self, name: str, compiled: Compiled, kept: list[str] | None) -> None:
        folded = compiled.capture.graph
        self._name, self._kept, self._architecture = name, kept, compiled.architecture
        self._literals = {id(value) for node in folded.nodes for value in facts(node).literals}
        self._graph, self._checks = _hollow(folded, self._literals), checks_of(compiled.capture)

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "_Migration":
        return self

    def _int8_graphs(self, folded: fx.Graph, entries: dict[str, Any], metadata: Any) -> Iterator[fx.Graph]:
        recipe = Version2Recipe(self._kept or [])
        graph = recipe.prepared(folded, self._name)
        layers = [layer.node for layer in layers_of(graph)]
        # Nothing tells int16 from float32, so the exact one is taken.
        stems = {re.sub(r"_\d+$", "", key) for key, x in entries.items() if x.dtype == torch.int8}
        guessed = [2 * (unused_name(facts(node).layer or "layer", "weight", ()) in stems) for node in layers]
        _, *codes = metadata.get("precisions", [1] if "version" in metadata else [2, 0, *guessed])
        if len(codes) == len(layers) + 1 and max(codes) < len(CODES):
            recipe.rest, *precisions = (CODES[code] for code in codes)
            recipe.precisions = {facts(node).key: each for node, each in zip(layers, precisions, strict=True)}
            recipe.summaries = {facts(node).key: Summary() for node in graph.nodes}
            yield Recipe.rewritten(recipe, graph)
        if not codes or "version" not in metadata:
            yield version_1.int8_graph(lowered_as_before(folded), self._name, recipe.kept)

    def _candidates(self, entries: dict[str, Any], metadata: Any) -> Iterator[tuple[fx.Graph, Any]]:
        for folded, checks in version_1.with_free_and_fixed_batch(self._graph, self._checks):
            graphs = [lowered_as_before(folded)] if self._kept is None else self._int8_graphs(folded, entries, metadata)
            yield from ((graph, checks) for graph in graphs)

    def __call__(self, entries: dict[str, Any], metadata: Any) -> dict[str, Tensor] | None:
        if not all(isinstance(value, Tensor) for value in entries.values()):
            return None
        with for_inference():
            for graph, checks in self._candidates(entries, metadata):
                buffers = _old_buffers(graph)
                literals = [name for name, x in buffers.items() if id(x) in self._literals]
                if (given := version_1.renamed(entries, buffers, literals)) is not None:
                    return self._with_tensors(graph, checks, {id(x): given[name] for name, x in buffers.items()})
        return None

    def _with_tensors(self, graph: fx.Graph, checks: Any, tensors: dict[int, Tensor]) -> dict[str, Tensor]:
        copies: dict[int, Tensor] = {}
        for node in graph.nodes:
            nodes.map_constants(
                node, lambda _, x: copies.setdefault(id(x), tensors[id(x)].detach().to(x.dtype, copy=True))
            )
        run_passes(graph, after=LAST_PASS, until=PRECISION if self._kept is None else BEFORE_PRECISION)
        data, buffers = stored(run_passes(graph, after=PRECISION), checks, self._architecture, self._kept is not None)
        return buffers | {GRAPH_KEY: as_tensor(data.text())}


def with_migration(name: str, compiled: Compiled, rounds: bool, kept: list[str] | None = None) -> OptimizedModule:
    """The module for a graph, which takes old `state_dict`s too. Only a quantized one has `kept` submodules."""
    module = compiled.module(rounds)
    vars(module)["_migration"] = _Migration(name, compiled, kept)
    return module
