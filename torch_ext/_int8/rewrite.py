"""Rewrites a fused float graph so that activations stay uint8 from one layer to the next."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._int8.calibrate import Calibrator, Quantization
from torch_ext._library import ops
from torch_ext._passes import nodes
from torch_ext._passes.activations import ACTIVATION_ARGUMENTS

aten = torch.ops.aten
LAYERS = (ops.fused_conv2d, ops.fused_linear)
# These only move or select elements, so bytes pass through with their scale.
MOVERS = (
    *(ops.max_pool2d, ops.avg_pool2d, aten.upsample_nearest2d, aten.reshape, aten.flatten, aten.permute, aten.clone),
    *(aten.transpose, aten.squeeze, aten.unsqueeze, aten.slice, aten.chunk, aten.split, aten.split_with_sizes),
)
# 255 * 127 times this many weights still fits int32.
LONGEST_SUM = 66_000


def _moves(node: fx.Node) -> bool:
    mover = node.args[0] if node.target is operator.getitem else node
    return (
        nodes.packet(mover) in MOVERS and not node.meta.get("pinned") and isinstance(nodes.first_input(node), fx.Node)
    )


def _byte_operands(node: fx.Node) -> list[Any]:
    """The inputs that one of our layers or passes could take as bytes."""
    values: Any = node.kwargs
    operands = values["inputs"] if "inputs" in values else [values["input"]]
    return [*operands, *([values["residual"]] if values["residual"] is not None else [])]


def quantize_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric for each output channel, over -127...127."""
    scale = weight.flatten(1).abs().amax(1) / 127
    scale = torch.where(scale > 1e-30, scale, 1.0)
    return (weight / scale.view(-1, *[1] * (weight.dim() - 1))).round().to(torch.int8), scale


class Int8Plan:
    """Which nodes compute in int8, and which values travel as bytes."""

    def __init__(self, graph: fx.Graph, stays_float: Callable[[fx.Node], bool]) -> None:
        self.layers = {node for node in graph.nodes if self._has_int8_form(node) and not stays_float(node)}
        # Backwards: a value is wanted as bytes if an int8 layer reads it, directly or through movers and passes.
        wanted: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            is_pass = nodes.packet(node) is ops.fused_elementwise and not stays_float(node)
            if node in self.layers or (is_pass and node in wanted):
                wanted.update(self.operands(node))
            elif _moves(node) and node in wanted:
                wanted.add(nodes.first_input(node))
        # Forwards: which values are made as bytes, and from which node they take their scale.
        self.passes: set[fx.Node] = set()
        self.scale_of: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            is_pass = nodes.packet(node) is ops.fused_elementwise and not stays_float(node)
            if is_pass and (node in wanted or any(operand in self.scale_of for operand in _byte_operands(node))):
                self.passes.add(node)
            if node in wanted and (node in self.layers or node in self.passes):
                self.scale_of[node] = node
            elif _moves(node) and nodes.first_input(node) in self.scale_of:
                self.scale_of[node] = self.scale_of[nodes.first_input(node)]

    @staticmethod
    def _has_int8_form(node: fx.Node) -> bool:
        weight: Any = node.kwargs.get("weight")
        if nodes.packet(node) not in LAYERS or nodes.dtype(node) != torch.float32:
            return False
        return 0 < weight.numel() <= LONGEST_SUM * len(weight) and bool(weight.isfinite().all())

    @staticmethod
    def operands(node: fx.Node) -> list[fx.Node]:
        """Those that must, or for a pass had better, be bytes. A linear layer adds its residual in float."""
        return _byte_operands(node)[: 1 if nodes.packet(node) is ops.fused_linear else None]

    def watched(self) -> set[fx.Node]:
        return {
            *self.scale_of.values(),
            *(operand for node in self.layers | self.passes for operand in self.operands(node)),
        }


class Int8Rewriter:
    def __init__(self, plan: Int8Plan, calibrator: Calibrator) -> None:
        self.plan, self.calibrator, self.graph = plan, calibrator, calibrator.part.graph
        self.ranges = {node: statistics.quantization() for node, statistics in calibrator.statistics.items()}
        self.bytes: dict[fx.Node, fx.Node] = {}  # for a node of the float graph, its value as bytes
        self.floats: dict[fx.Node, fx.Node] = {}  # and as floats
        self.result = fx.Graph()

    def run(self) -> fx.Graph:
        nodes.evaluate(self.graph, self.calibrator.first_inputs, self._measure_error)
        for node in self.graph.nodes:
            if node in self.plan.layers:
                made = self._layer(node)
            elif node in self.plan.passes:
                made = self._pass(node)
            elif (
                node in self.plan.scale_of or nodes.packet(node) in (ops.global_avg_pool2d, aten.sym_size)
            ) and nodes.first_input(node) in self.plan.scale_of:
                made = self._reader_of_bytes(node)
            else:
                made = self.result.node_copy(node, self._as_floats)
            if node in self.plan.scale_of and nodes.dtype(made):
                made.meta["dtype"] = torch.uint8
            (self.bytes if node in self.plan.scale_of else self.floats)[node] = made
        return self.result

    def _range(self, node: fx.Node) -> Quantization:
        return self.ranges[self.plan.scale_of.get(node, node)]

    def _add(self, like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.result.call_function(target.default, *nodes.named_arguments(target.default, args, kwargs))
        node.meta = dict(like.meta)
        return node

    def _convert(self, node: fx.Node, source: fx.Node, name: str, **arguments: Any) -> fx.Node:
        unused = dict.fromkeys(["scale", "shift", "residual"])
        made = self._add(node, ops.fused_elementwise, [source], **{"ranges": None, **unused, **arguments})
        made.meta = {"layer": node.meta.get("layer"), "fused": (name,)}
        return made

    def _as_bytes(self, node: fx.Node) -> fx.Node:
        if node not in self.bytes:
            self.bytes[node] = self._convert(node, self.floats[node], "quantize", output_range=self._range(node).range)
        return self.bytes[node]

    def _as_floats(self, node: fx.Node) -> fx.Node:
        if node not in self.floats:
            self.floats[node] = self._convert(node, self.bytes[node], "dequantize", ranges=[self._range(node).range])
        return self.floats[node]

    def _output(self, node: fx.Node) -> dict[str, Any]:
        activation = {name: node.kwargs[name] for name in ACTIVATION_ARGUMENTS}
        return {"output_range": self._range(node).range if node in self.plan.scale_of else None, **activation}

    def _int8_weights(self, node: fx.Node) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The bytes, their scales, what they stand for, and a bias that cancels the mean effect of their rounding."""
        values: Any = node.kwargs
        weight, groups = values["weight"], values.get("groups", 1)
        quantized, scale = quantize_weights(weight)
        rounded = quantized * scale.view(-1, *[1] * (weight.dim() - 1))
        lost = (weight - rounded).reshape(groups, len(weight) // groups, weight.size(1), -1).sum(3)
        means = self.calibrator.statistics[values["input"]].channel_means + torch.zeros(groups * weight.size(1))
        bias = (lost * means.view(groups, 1, -1)).sum(2).flatten()
        return quantized, scale, rounded, bias if values["bias"] is None else bias + values["bias"]

    def _layer(self, node: fx.Node) -> fx.Node:
        values: Any = node.kwargs
        source, residual = self._range(values["input"]), values["residual"]
        weight, scale, _, bias = self._int8_weights(node)
        operands = (self._as_bytes(values["input"]), source.range, weight, scale, bias)
        output = self._output(node)
        if nodes.packet(node) is ops.fused_conv2d:
            if residual is not None:
                output |= {"residual": self._as_bytes(residual), "residual_range": self._range(residual).range}
            window = (values[name] for name in ("stride", "padding", "dilation", "groups"))
            return self._add(node, ops.quantized_conv2d, *operands, *window, **output)
        if residual is None:
            return self._add(node, ops.quantized_linear, *operands, **output)
        product = self._add(node, ops.quantized_linear, *operands, None)
        total = self.result.call_function(
            aten.add.Tensor, *nodes.named_arguments(aten.add.Tensor, (product, self._as_floats(residual)), {})
        )
        total.meta = {"dtype": torch.float32, "sure_dtype": True, "shape": nodes.shape(node)}
        if output["output_range"] is None and output["activation"] == "none":
            return total
        return self._convert(node, total, "activation", **output)

    def _pass(self, node: fx.Node) -> fx.Node:
        values: Any = node.kwargs
        residual = values["residual"]
        quantized = [source for source in values["inputs"] if source in self.plan.scale_of] + (
            [] if residual is None else [residual]
        )
        return self._add(
            node,
            ops.fused_elementwise,
            [
                self.bytes[source] if source in self.plan.scale_of else self.floats[source]
                for source in values["inputs"]
            ],
            [self._range(source).range for source in quantized] or None,
            *fx.map_arg((values["scale"], values["shift"]), self._as_floats),
            None if residual is None else self._as_bytes(residual),
            **self._output(node),
        )

    def _reader_of_bytes(self, node: fx.Node) -> fx.Node:
        source = nodes.first_input(node)
        made = self.result.node_copy(
            node, lambda other: self.bytes[other] if other is source else self._as_floats(other)
        )
        if "input_range" in made.kwargs:
            nodes.update(made, input_range=self._range(source).range)
        return made

    def _measure_error(self, node: fx.Node, values: dict[fx.Node, Any]) -> None:
        """The error that this layer alone adds: its input, weights and output are rounded, and nothing before it is."""
        if node not in self.plan.layers:
            return
        _, _, weight, bias = self._int8_weights(node)
        rounded = {operand: self._range(operand).rounded(values[operand]) for operand in self.plan.operands(node)}
        arguments: Any = fx.map_arg(node.kwargs, lambda source: rounded.get(source, values[source]))
        output = node.target(**{**arguments, "weight": weight, "bias": bias})  # type: ignore[operator]
        output = self._range(node).rounded(output) if node in self.plan.scale_of else output
        node.meta["error"] = float((output - values[node]).norm() / values[node].norm().clamp(min=1e-30))
