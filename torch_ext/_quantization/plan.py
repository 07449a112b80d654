"""Decides, from the set of int8 layers alone, which `affine` nodes join them, and which values travel as uint8."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine
from torch_ext._library import ops
from torch_ext._quantization.layers import Layer, layer_of
from torch_ext._quantization.trained import given_qparams

aten = torch.ops.aten
# These only move or select elements, so uint8 passes through with their scale.
MOVERS = (
    *(ops.max_pool2d, aten.upsample_nearest2d, aten.reshape, aten.flatten, aten.permute, aten.clone, aten.transpose),
    *(aten.squeeze, aten.unsqueeze, aten.slice, aten.chunk, aten.split, aten.split_with_sizes),
)
WIDEST_SHARED_AVERAGE = 9  # pixels; a wider one is so much smaller than its input that it needs a scale of its own


def is_affine(node: fx.Node) -> bool:
    return engine.kind(node) == "affine" and not facts(node).kept


def affine_operands(node: Any) -> list[fx.Node]:
    return [*node.kwargs["inputs"], *nodes.among(node.kwargs.get("residual"))]


def reads_any_dtype(node: fx.Node) -> bool:
    return engine.kind(node) == "global_avg_pool" or nodes.packet(node) is aten.sym_size


class Int8Plan:
    is_calibrated = True

    def __init__(self, graph: fx.Graph, layers: Collection[fx.Node], unknown: Collection[fx.Node] = ()) -> None:
        """`unknown` are values without a range, none of which the layers read."""
        self.graph, self._unknown = graph, set(unknown)
        self.layers: dict[fx.Node, Layer] = {node: layer_of(node) for node in layers}  # type: ignore[misc]
        self.affines: set[fx.Node] = set()
        self.scale_of: dict[fx.Node, fx.Node] = {}  # for each value that is made as uint8, whose range it has
        self._decide()

    def _decide(self) -> None:
        exact = self._exact() | self._unknown
        as_uint8 = self.wanted(exact) - exact
        for node in self.graph.nodes:
            if is_affine(node) and (node in as_uint8 or self._reads_uint8(node)):
                self.affines.add(node)
            if node in as_uint8 and (node in self.layers or node in self.affines):
                self.scale_of[node] = node
            elif self.moves(node) and nodes.first_input(node) in self.scale_of:
                self.scale_of[node] = self.scale_of[nodes.first_input(node)]

    def moves(self, node: Any) -> bool:
        mover = node.args[0] if node.target is operator.getitem else node
        is_free = not facts(node).pinned and isinstance(nodes.first_input(node), fx.Node)
        is_pool = engine.kind(node) == "max_pool" and len(nodes.shape(node)) == 4
        return is_free and (nodes.packet(mover) in MOVERS or is_pool or self._blends(node))

    def _blends(self, node: Any) -> bool:
        """Its results lie between its inputs, and are not much smaller."""
        if engine.kind(node) == "avg_pool":
            return len(nodes.shape(node)) == 4 and math.prod(node.kwargs["kernel"]) <= WIDEST_SHARED_AVERAGE
        return node.target is aten.upsample_bilinear2d.vec and len(node.all_input_nodes) == 1

    def _reads_uint8(self, node: fx.Node) -> bool:
        """Of an `affine` node, whose residual must be uint8 if anything is."""
        return any(each in self.scale_of for each in nodes.among(node.kwargs.get("residual")) or affine_operands(node))

    def adds_uint8(self, node: fx.Node, makes_uint8: bool) -> bool:
        """Whether a layer takes its residual as uint8. Otherwise it is added afterwards, in float."""
        is_cheap = makes_uint8 or self.layers[node].residual in self.scale_of
        return self.layers[node].residual is not None and engine.kind(node) == "conv" and is_cheap

    def _exact(self) -> set[fx.Node]:
        """The values that are made as floats, whoever else reads them as uint8."""
        leaving, exact = {self.graph.output_node()}, set[fx.Node]()
        for node in reversed(self.graph.nodes):
            if nodes.is_size_query(node):
                continue
            layer = layer_of(node)
            if node in leaving:  # all that reaches the caller without passing through a layer
                leaving.update(node.all_input_nodes if layer is None else nodes.among(layer.residual))
            takes_uint8 = node in self.layers or is_affine(node) or reads_any_dtype(node)
            if not takes_uint8 and (node in exact or not self.moves(node)):
                exact.update(node.all_input_nodes)
            if is_affine(node):
                exact.update(nodes.among(node.kwargs.get("gate")))
                exact.update([] if self._unknown.isdisjoint(affine_operands(node)) else [node])
        return exact | leaving

    def wanted(self, exact: Collection[fx.Node] = ()) -> set[fx.Node]:
        """The values that an int8 layer reads, directly or through movers and `affine` nodes."""
        wanted: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            makes_uint8 = node in wanted and node not in exact
            if node in self.layers:
                layer = self.layers[node]
                wanted.update([layer.source, *[layer.residual] * self.adds_uint8(node, makes_uint8)])
            elif makes_uint8 and is_affine(node):
                wanted.update(affine_operands(node))
            elif makes_uint8 and self.moves(node):
                wanted.add(nodes.first_input(node))
        return wanted


class TrainedPlan(Int8Plan):
    """Values are rounded where training rounded them, and nowhere else."""

    is_calibrated = False

    def _decide(self) -> None:
        for node in self.graph.nodes:
            if node in self.layers and self.layers[node].source not in self.scale_of:
                del self.layers[node]
            if is_affine(node) and self._reads_uint8(node):
                self.affines.add(node)
            readers = nodes.readers(node)
            if given_qparams(node) is not None:
                self.scale_of[node] = node
            elif (node in self.layers or node in self.affines) and len(readers) == 1 and given_qparams(readers[0]):
                self.scale_of[node] = readers[0]
            elif self.moves(node) and nodes.first_input(node) in self.scale_of:
                self.scale_of[node] = self.scale_of[nodes.first_input(node)]

    def _blends(self, node: Any) -> bool:
        return False

    def adds_uint8(self, node: fx.Node, makes_uint8: bool) -> bool:
        return super().adds_uint8(node, False)
