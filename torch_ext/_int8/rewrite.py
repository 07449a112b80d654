"""Rewrites a fused float graph by its plan, so that activations stay uint8 from one layer to the next."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._int8 import weights
from torch_ext._int8.layers import OPERATORS, Layer
from torch_ext._int8.plan import BYTE_READERS, Int8Plan, TrainedPlan, Version1Plan
from torch_ext._int8.ranges import Quantization, Summary, covering
from torch_ext._int8.trained import given_range
from torch_ext._library import ops
from torch_ext._passes import nodes, steps
from torch_ext._passes.activations import ACTIVATION_ARGUMENTS
from torch_ext._passes.join import concatenated

aten = torch.ops.aten
COARSE = {"silu": "coarse_silu", "gelu": "coarse_gelu", "gelu_tanh": "coarse_gelu"}  # for results that become bytes
WIDEST_SHARED_RANGE = 2  # times a part's own, for the parts of a concatenation to be made in place


class Int8Rewriter:
    def __init__(self, plan: Int8Plan, summary_of: Callable[[fx.Node], Summary]) -> None:
        self.plan, self.summary_of = plan, summary_of
        self.is_calibrated = not isinstance(plan, TrainedPlan | Version1Plan)
        self.ranges: dict[fx.Node, Quantization] = {}
        self.bytes: dict[fx.Node, fx.Node] = {}  # for a node of the float graph, its value as bytes
        self.floats: dict[fx.Node, fx.Node] = {}  # and as floats
        self.result = fx.Graph()
        self.smoothing, self.weights = cache(self._smoothing), cache(self._weights)
        if self.is_calibrated:
            self._share_ranges()

    def run(self) -> fx.Graph:
        plan = self.plan
        for node in plan.graph.nodes:
            if node in plan.layers:
                made = self._layer(plan.layers[node])
            elif node in plan.passes:
                made = self._pass(node)
            elif node in plan.scale_of and plan.scale_of[node] is node:
                made = self._fake_quantizer(node)
            elif (node in plan.scale_of or nodes.packet(node) in BYTE_READERS) and (
                nodes.first_input(node) in plan.scale_of
            ):
                made = self._reader_of_bytes(node)
            else:
                made = self.result.node_copy(node, self._as_floats)
            if node in plan.scale_of and nodes.dtype(made):
                made.meta |= {"dtype": torch.uint8, "quantized": True}
            (self.bytes if node in plan.scale_of else self.floats)[node] = made
        return self.result

    def simulated(self, node: fx.Node, values: dict[fx.Node, Any]) -> Tensor:
        """A layer's result if its own input, weights and output are rounded, and nothing before it is."""
        layer, held = self.plan.layers[node], self.weights(node)
        source, residual = values[layer.source], values.get(layer.residual)
        if (smoothed := self.smoothing(layer.source)) is not None:
            sizes = [-1, *[1] * (source.dim() - 1 - steps.channel_dim(source))]
            source = source * smoothed.scale.view(sizes) + smoothed.shift.view(sizes)
        if self.plan.adds_bytes(node, node in self.plan.scale_of):
            residual = self._range(layer.residual).rounded(values[layer.residual])
        output = layer.run(self._range(layer.source).rounded(source), residual, held.floats, held.bias)
        return self._range(node).rounded(output) if node in self.plan.scale_of else output

    def _range(self, node: fx.Node) -> Quantization:
        owner = self.plan.scale_of.get(node, node)
        if owner not in self.ranges:  # each gets a tensor of its own, so that no data affects the names of buffers
            own = (self.smoothing(owner) or self.summary_of(owner)).range
            self.ranges[owner] = given_range(owner) or dataclasses.replace(own)
        return self.ranges[owner]

    def _share_ranges(self) -> None:
        scale_of, groups, finest = self.plan.scale_of, dict[fx.Node, set[fx.Node]](), dict[fx.Node, float]()
        for node in filter(self.plan.passes.__contains__, self.plan.graph.nodes):
            parts = concatenated(node)
            if not parts or not all(each in scale_of for each in (node, *parts)):
                continue
            owners = [scale_of[each] for each in (node, *parts)]
            group = {member for owner in owners for member in groups.get(owner, {owner})}
            lows, highs = zip(*(self._range(member).ends for member in group), strict=True)
            shared = covering(min(lows), max(highs))
            if shared.scale <= WIDEST_SHARED_RANGE * min(finest.setdefault(m, self._range(m).scale) for m in group):
                groups |= dict.fromkeys(group, group)
                self.ranges |= {member: dataclasses.replace(shared) for member in group}

    def _smoothing(self, source: fx.Node) -> weights.Smoothing | None:
        """For floats that are rounded for linear layers alone, where that takes a pass anyway."""
        readers = [user for user in source.users if user in self.plan.layers or user in self.plan.passes]
        layers = [self.plan.layers[user] for user in readers if user.meta.get("linear") and user in self.plan.layers]
        if not self.is_calibrated or source in self.plan.scale_of or not layers or len(layers) < len(readers):
            return None
        is_added = any(layer.residual is source and self.plan.adds_bytes(layer.node, True) for layer in layers)
        layers = [layer for layer in layers if layer.source is source]
        if is_added or not layers or not nodes.has_sure_rank(source) or len(nodes.shape(source)) not in (2, 3, 4):
            return None
        summary = self.summary_of(source)
        if len(nodes.shape(source)) == 2:  # a classifier's features stand out only for the classes that calibration saw
            summary = dataclasses.replace(summary, channels=None)
        return weights.smoothing(summary, layers)

    def _weights(self, node: fx.Node) -> weights.Int8Weights:
        layer = self.plan.layers[node]
        if isinstance(self.plan, TrainedPlan) and (recovered := weights.recovered(layer)) is not None:
            return recovered
        channels = self.summary_of(layer.source).channels
        fits = channels is not None and channels.size(1) == layer.groups * layer.weight.size(1)
        return weights.rounded(layer, channels[2] if fits else None, self.smoothing(layer.source))  # type: ignore[index]

    def _add(self, like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.result.call_function(target, *nodes.named_arguments(target, args, kwargs))
        node.meta = dict(like.meta)
        return node

    def _convert(self, node: fx.Node, source: fx.Node, name: str, **arguments: Any) -> fx.Node:
        unused = dict.fromkeys(["ranges", "scale", "shift", "residual"])
        made = self._add(node, ops.fused_elementwise.default, [source], **(unused | arguments))
        dtype = torch.float32 if arguments.get("output_range") is None else torch.uint8
        known: dict[str, Any] = {key: node.meta[key] for key in ("layer", "shape", "unsure_rank") if key in node.meta}
        made.meta = {**known, "fused": (name,), "dtype": dtype}
        return made

    def _as_bytes(self, node: fx.Node) -> fx.Node:
        if node not in self.bytes:
            smoothed = self.smoothing(node)
            terms = {} if smoothed is None else {"scale": smoothed.scale, "shift": smoothed.shift}
            self.bytes[node] = self._convert(
                node, self.floats[node], "quantize", output_range=self._range(node).range, **terms
            )
        return self.bytes[node]

    def _as_floats(self, node: fx.Node) -> fx.Node:
        if node not in self.floats:
            self.floats[node] = self._convert(node, self.bytes[node], "dequantize", ranges=[self._range(node).range])
        return self.floats[node]

    def _output(self, node: fx.Node, *activation: Any) -> dict[str, Any]:
        name, low, high = activation or (nodes.arguments(node)[each] for each in ACTIVATION_ARGUMENTS)
        output_range = self._range(node).range if node in self.plan.scale_of else None
        name = COARSE.get(name, name) if self.is_calibrated and output_range is not None else name
        return {"output_range": output_range, "activation": name, "low": low, "high": high}

    def _layer(self, layer: Layer) -> fx.Node:
        node, held = layer.node, self.weights(layer.node)
        source, source_range = self._as_bytes(layer.source), self._range(layer.source).range
        if nodes.packet(node) not in OPERATORS:
            return self._step(layer, source, source_range)
        operands = [source, source_range, held.integers, held.scale, held.bias]
        target, output = ops.quantized_linear.default, self._output(node)
        if nodes.packet(node) is ops.fused_conv2d:
            target = ops.quantized_conv2d.default
            operands += [node.kwargs[name] for name in ("stride", "padding", "dilation", "groups")]
        if self.plan.adds_bytes(node, node in self.plan.scale_of):
            output |= {"residual": self._as_bytes(layer.residual), "residual_range": self._range(layer.residual).range}
        elif layer.residual is not None:
            return self._added_in_float(layer, self._add(node, target, *operands, None), output)
        return self._add(node, target, *operands, **output)

    def _added_in_float(self, layer: Layer, product: fx.Node, output: dict[str, Any]) -> fx.Node:
        total = self._add(layer.node, aten.add.Tensor, product, self._as_floats(layer.residual))
        total.meta |= {"sure_dtype": True, "multiply_adds": 0, "fused": ()}
        total.meta.pop("error", None)
        if output["output_range"] is None and output["activation"] == "none":
            return total
        return self._convert(layer.node, total, "activation", **output)

    def _step(self, layer: Layer, source: fx.Node, source_range: Tensor) -> fx.Node:
        kind, fields = steps.step_of(layer.node)  # type: ignore[misc]
        held, output = self.weights(layer.node), self._output(layer.node, *fields.get("activation", ("none", 0, 0)))
        window = ("stride", "padding", *(["extra"] if layer.is_transposed else ["dilation", "groups"]))
        made = self._add(
            layer.node,
            steps.engine_step,
            **{"inputs": [source], "ranges": source_range, "weight": layer.stored(held.integers)},
            **{"scale": held.scale, "bias": held.bias, "output_range": output.pop("output_range")},
            **{name: fields[name] for name in window},
            activation=list(output.values()),
            kind=f"int8_{kind}",
        )
        made.meta["label"] = f"quantized_{kind}"
        return made

    def _pass(self, node: fx.Node) -> fx.Node:
        values, scale_of = nodes.arguments(node), self.plan.scale_of
        residual = values["residual"]
        quantized = [source for source in values["inputs"] if source in scale_of] + nodes.among(residual)
        return self._add(
            node,
            ops.fused_elementwise.default,
            [self.bytes[source] if source in scale_of else self.floats[source] for source in values["inputs"]],
            [self._range(source).range for source in quantized] or None,
            *fx.map_arg((values["scale"], values["shift"]), self._as_floats),
            None if residual is None else self._as_bytes(residual),
            **self._output(node),
        )

    def _fake_quantizer(self, node: fx.Node) -> fx.Node:
        source, wanted = nodes.first_input(node), self._range(node).range
        if self.plan.scale_of.get(source) is node:
            return self.bytes[source]
        if source in self.plan.scale_of:
            ranges = [self._range(source).range]
            return self._convert(node, self.bytes[source], "requantize", ranges=ranges, output_range=wanted)
        return self._convert(node, self.floats[source], "quantize", output_range=wanted)

    def _reader_of_bytes(self, node: fx.Node) -> fx.Node:
        source = nodes.first_input(node)
        made = self.result.node_copy(
            node, lambda other: self.bytes[other] if other is source else self._as_floats(other)
        )
        if "input_range" in made.kwargs:
            nodes.update(made, input_range=self._range(source).range)
        return made
