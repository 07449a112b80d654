"""Decides, from the set of int8 layers alone, which passes join them, and which values travel as bytes."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from torch_ext._int8.layers import Layer, layer_of
from torch_ext._int8.trained import given_range
from torch_ext._library import ops
from torch_ext._passes import nodes

aten = torch.ops.aten
# These only move or select elements, so bytes pass through with their scale.
MOVERS = (
    *(ops.max_pool2d, aten.upsample_nearest2d, aten.reshape, aten.flatten, aten.permute, aten.clone, aten.transpose),
    *(aten.squeeze, aten.unsqueeze, aten.slice, aten.chunk, aten.split, aten.split_with_sizes),
)
BYTE_READERS = (ops.global_avg_pool2d, aten.sym_size)
WIDEST_SHARED_AVERAGE = 9  # pixels; a wider one is so much smaller than its input that it needs a scale of its own


def is_pass(node: fx.Node) -> bool:
    return nodes.packet(node) is ops.fused_elementwise and not node.meta.get("kept")


def pass_operands(node: Any) -> list[fx.Node]:
    return [*node.kwargs["inputs"], *nodes.among(node.kwargs["residual"])]


class Int8Plan:
    def __init__(self, graph: fx.Graph, layers: Collection[fx.Node], unknown: Collection[fx.Node] = ()) -> None:
        """`unknown` are values without a range, none of which the layers read."""
        self.graph, self._unknown = graph, set(unknown)
        self.layers: dict[fx.Node, Layer] = {node: layer_of(node) for node in layers}  # type: ignore[misc]
        self.passes: set[fx.Node] = set()
        self.scale_of: dict[fx.Node, fx.Node] = {}  # for each value that is made as bytes, whose range it has
        self._decide()

    def _decide(self) -> None:
        exact = self._exact() | self._unknown
        as_bytes = self.wanted(exact) - exact
        for node in self.graph.nodes:
            if is_pass(node) and (node in as_bytes or self._reads_bytes(node)):
                self.passes.add(node)
            if node in as_bytes and (node in self.layers or node in self.passes):
                self.scale_of[node] = node
            elif self.moves(node) and nodes.first_input(node) in self.scale_of:
                self.scale_of[node] = self.scale_of[nodes.first_input(node)]

    def moves(self, node: Any) -> bool:
        mover = node.args[0] if node.target is operator.getitem else node
        is_free = not node.meta.get("pinned") and isinstance(nodes.first_input(node), fx.Node)
        return is_free and (nodes.packet(mover) in MOVERS or self._blends(node))

    def _blends(self, node: Any) -> bool:
        """Its results lie between its inputs, and are not much smaller."""
        if nodes.packet(node) is ops.avg_pool2d:
            return math.prod(node.kwargs["kernel_size"]) <= WIDEST_SHARED_AVERAGE
        return node.target is aten.upsample_bilinear2d.vec and len(node.all_input_nodes) == 1

    def _reads_bytes(self, node: fx.Node) -> bool:
        """Of a pass, whose residual must be bytes if anything is."""
        return any(each in self.scale_of for each in nodes.among(node.kwargs["residual"]) or pass_operands(node))

    def adds_bytes(self, node: fx.Node, makes_bytes: bool) -> bool:
        """Whether a layer takes its residual as bytes. Otherwise it is added afterwards, in float."""
        is_cheap = makes_bytes or self.layers[node].residual in self.scale_of
        return self.layers[node].residual is not None and nodes.packet(node) is ops.fused_conv2d and is_cheap

    def _exact(self) -> set[fx.Node]:
        """The values that are made as floats, whoever else reads them as bytes."""
        leaving, exact = {self.graph.output_node()}, set[fx.Node]()
        for node in reversed(self.graph.nodes):
            if nodes.is_size_query(node):
                continue
            layer = layer_of(node)
            if node in leaving:  # all that reaches the caller without passing through a product
                leaving.update(node.all_input_nodes if layer is None else nodes.among(layer.residual))
            takes_bytes = node in self.layers or is_pass(node) or nodes.packet(node) in BYTE_READERS
            if not takes_bytes and (node in exact or not self.moves(node)):
                exact.update(node.all_input_nodes)
            if is_pass(node):
                exact.update(nodes.among([node.kwargs["scale"], node.kwargs["shift"]]))
                exact.update([node] if node.kwargs["residual"] in self._unknown else [])
        return exact | leaving

    def wanted(self, exact: Collection[fx.Node] = ()) -> set[fx.Node]:
        """The values that an int8 layer reads, directly or through movers and passes."""
        wanted: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            makes_bytes = node in wanted and node not in exact
            if node in self.layers:
                layer = self.layers[node]
                wanted.update([layer.source, *[layer.residual] * self.adds_bytes(node, makes_bytes)])
            elif makes_bytes and is_pass(node):
                wanted.update(pass_operands(node))
            elif makes_bytes and self.moves(node):
                wanted.add(nodes.first_input(node))
        return wanted


class TrainedPlan(Int8Plan):
    """Values are rounded where training rounded them, and nowhere else."""

    def _decide(self) -> None:
        for node in self.graph.nodes:
            if node in self.layers and self.layers[node].source not in self.scale_of:
                del self.layers[node]
            if is_pass(node) and self._reads_bytes(node):
                self.passes.add(node)
            readers = nodes.readers(node)
            if given_range(node) is not None:
                self.scale_of[node] = node
            elif (node in self.layers or node in self.passes) and len(readers) == 1 and given_range(readers[0]):
                self.scale_of[node] = readers[0]
            elif self.moves(node) and nodes.first_input(node) in self.scale_of:
                self.scale_of[node] = self.scale_of[nodes.first_input(node)]

    def _blends(self, node: Any) -> bool:
        return False

    def adds_bytes(self, node: fx.Node, makes_bytes: bool) -> bool:
        return super().adds_bytes(node, False)


class Version1Plan(Int8Plan):
    """What a `state_dict` of format version 1 was made for."""

    def _exact(self) -> set[fx.Node]:
        return set()

    def _blends(self, node: Any) -> bool:
        return nodes.packet(node) is ops.avg_pool2d

    def _reads_bytes(self, node: fx.Node) -> bool:
        return any(operand in self.scale_of for operand in pass_operands(node))

    def adds_bytes(self, node: fx.Node, makes_bytes: bool) -> bool:
        return super().adds_bytes(node, True)
