"""Rewrites a fused float graph by its plan, so that activations stay uint8 from one layer to the next."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir import engine
from torch_ext._lowering.activations import ADD
from torch_ext._lowering.resize import concatenated
from torch_ext._quantization import weights
from torch_ext._quantization.layers import Layer
from torch_ext._quantization.observers import QParams, Summary, covering
from torch_ext._quantization.plan import Int8Plan, TrainedPlan, reads_any_dtype
from torch_ext._quantization.trained import given_qparams

COARSE = {"silu": "coarse_silu", "gelu": "coarse_gelu", "gelu_tanh": "coarse_gelu"}  # for results that become uint8
WIDEST_SHARED_RANGE = 2  # times a part's own, for the parts of a concatenation to be made in place


def _channel_axis(node: fx.Node) -> int:
    return 1 if engine.is_image(node) and nodes.has_sure_rank(node) else -1


class Int8Rewriter:
    def __init__(self, plan: Int8Plan, summary_of: Callable[[fx.Node], Summary]) -> None:
        self.plan, self.summary_of = plan, summary_of
        self.is_calibrated = plan.is_calibrated
        self.qparams: dict[fx.Node, QParams] = {}
        self.uint8: dict[fx.Node, fx.Node] = {}  # for a node of the float graph, its value as uint8
        self.floats: dict[fx.Node, fx.Node] = {}  # and as floats
        self.result = fx.Graph()
        self.smoothing, self.weights = cache(self._smoothing), cache(self._weights)
        if self.is_calibrated:
            self._share_qparams()

    def run(self) -> fx.Graph:
        plan = self.plan
        for node in plan.graph.nodes:
            if node in plan.layers:
                made = self._layer(plan.layers[node])
            elif node in plan.affines:
                made = self._affine(node)
            elif node in plan.scale_of and plan.scale_of[node] is node:
                made = self._fake_quantizer(node)
            elif (node in plan.scale_of or reads_any_dtype(node)) and (nodes.first_input(node) in plan.scale_of):
                made = self._reader_of_uint8(node)
            else:
                made = nodes.copy_into(self.result, node, self._as_floats)
            if node in plan.scale_of and nodes.dtype(made):
                describe(made, made, dtype=torch.uint8, quantized=True)
            (self.uint8 if node in plan.scale_of else self.floats)[node] = made
        return self.result

    def simulated(self, node: fx.Node, values: dict[fx.Node, Any]) -> Tensor:
        """A layer's result if its own input, weights and output are rounded, and nothing before it is."""
        layer, held = self.plan.layers[node], self.weights(node)
        source, residual = values[layer.source], values.get(layer.residual)
        if (smoothed := self.smoothing(layer.source)) is not None:
            sizes = [-1, *[1] * (source.dim() - 1 - _channel_axis(layer.source) % source.dim())]
            source = source * smoothed.scale.view(sizes) + smoothed.shift.view(sizes)
        if self.plan.adds_uint8(node, node in self.plan.scale_of):
            residual = self._qparams(layer.residual).rounded(values[layer.residual])
        output = layer.run(self._qparams(layer.source).rounded(source), residual, held.floats, held.bias)
        return self._qparams(node).rounded(output) if node in self.plan.scale_of else output

    def _qparams(self, node: fx.Node) -> QParams:
        owner = self.plan.scale_of.get(node, node)
        if owner not in self.qparams:  # each gets a tensor of its own, so that no data affects the names of buffers
            own = (self.smoothing(owner) or self.summary_of(owner)).qparams
            self.qparams[owner] = given_qparams(owner) or dataclasses.replace(own)
        return self.qparams[owner]

    def _share_qparams(self) -> None:
        scale_of, groups, finest = self.plan.scale_of, dict[fx.Node, set[fx.Node]](), dict[fx.Node, float]()
        for node in filter(self.plan.affines.__contains__, self.plan.graph.nodes):
            parts = concatenated(node)
            if not parts or not all(each in scale_of for each in (node, *parts)):
                continue
            owners = [scale_of[each] for each in (node, *parts)]
            group = {member for owner in owners for member in groups.get(owner, {owner})}
            lows, highs = zip(*(self._qparams(member).ends for member in group), strict=True)
            shared = covering(min(lows), max(highs))
            if shared.scale <= WIDEST_SHARED_RANGE * min(finest.setdefault(m, self._qparams(m).scale) for m in group):
                groups |= dict.fromkeys(group, group)
                self.qparams |= {member: dataclasses.replace(shared) for member in group}

    def _smoothing(self, source: fx.Node) -> weights.Smoothing | None:
        """For floats that are rounded for linear layers alone, where that takes a pass anyway."""
        readers = [user for user in source.users if user in self.plan.layers or user in self.plan.affines]
        layers = [self.plan.layers[user] for user in readers if facts(user).linear and user in self.plan.layers]
        if not self.is_calibrated or source in self.plan.scale_of or not layers or len(layers) < len(readers):
            return None
        is_added = any(layer.residual is source and self.plan.adds_uint8(layer.node, True) for layer in layers)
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

    def _add(self, like: fx.Node, kind: str, inputs: list[fx.Node], **fields: Any) -> fx.Node:
        given = {name: value for name, value in fields.items() if value is not None}
        node = self.result.call_function(engine.Operator(kind), (), {"inputs": inputs, **given})
        is_quantized = "output_qparams" in given
        return describe(
            node, like, dtype=torch.uint8 if is_quantized else torch.float32, quantized=is_quantized, sure_dtype=True
        )

    def _convert(self, node: fx.Node, source: fx.Node, name: str, **fields: Any) -> fx.Node:
        made = self._add(node, "affine", [source], axis=_channel_axis(node), **fields)
        return describe(
            made,
            made,
            fused=(name,),
            multiply_adds=0,
            error=None,
            pinned=False,
            fence=False,
            varies=False,
            channels_last=engine.is_image(node),
        )

    def _as_uint8(self, node: fx.Node) -> fx.Node:
        if node not in self.uint8:
            self.uint8[node] = self._quantized(node)
        return self.uint8[node]

    def _quantized(self, node: fx.Node) -> fx.Node:
        smoothed, qparams = self.smoothing(node), self._qparams(node).tensor
        if smoothed is None and self._repeats_pixels(node):  # rounding commutes with that, and has less to do before it
            source = nodes.first_input(node)
            made = self._copy_onto(
                node, self._convert(source, self._as_floats(source), "quantize", output_qparams=qparams)
            )
            return describe(made, made, dtype=torch.uint8, quantized=True)
        terms = {} if smoothed is None else {"scale": smoothed.scale, "bias": smoothed.shift}
        return self._convert(node, self.floats[node], "quantize", output_qparams=qparams, **terms)

    def _copy_onto(self, node: fx.Node, uint8: fx.Node) -> fx.Node:
        """The node, with this for its first input."""
        first = nodes.first_input(node)
        return nodes.copy_into(self.result, node, lambda each: uint8 if each is first else self._as_floats(each))

    def _repeats_pixels(self, node: fx.Node) -> bool:
        if not nodes.calls(node, torch.ops.aten.upsample_nearest2d.vec) or not self.plan.moves(node):
            return False
        factors: Any = node.kwargs["scale_factors"]
        return bool(factors) and all(type(each) in (int, float) and each > 1 and each % 1 == 0 for each in factors)

    def _as_floats(self, node: fx.Node) -> fx.Node:
        if node not in self.floats:
            self.floats[node] = self._convert(
                node, self.uint8[node], "dequantize", qparams=[self._qparams(node).tensor]
            )
        return self.floats[node]

    def _output(self, node: fx.Node) -> dict[str, Any]:
        """The fields of what follows the residual."""
        fields = {name: nodes.arguments(node).get(name) for name in ("activation", "slopes")}
        if node not in self.plan.scale_of:
            return fields
        if fields["activation"] and self.is_calibrated:
            name, *bounds = fields["activation"]
            fields["activation"] = [COARSE.get(name, name), *bounds]
        return fields | {"output_qparams": self._qparams(node).tensor}

    def _layer(self, layer: Layer) -> fx.Node:
        node, held, output = layer.node, self.weights(layer.node), self._output(layer.node)
        source, qparams = self._as_uint8(layer.source), [self._qparams(layer.source).tensor]
        window = ("stride", "padding", *(["output_padding"] if layer.is_transposed else ["dilation", "groups"]))
        fields = {name: node.kwargs.get(name) for name in window}
        fields |= {"weight": layer.stored(held.integers), "scale": held.scale, "bias": held.bias}
        if self.plan.adds_uint8(node, node in self.plan.scale_of):
            fields["residual"] = self._as_uint8(layer.residual)
            qparams.append(self._qparams(layer.residual).tensor)
        elif layer.residual is not None:
            product = self._add(node, f"int8_{engine.kind(node)}", [source], **fields, qparams=qparams)
            return self._added_in_float(layer, product, output)
        return self._add(node, f"int8_{engine.kind(node)}", [source], **fields, qparams=qparams, **output)

    def _added_in_float(self, layer: Layer, product: fx.Node, output: dict[str, Any]) -> fx.Node:
        total = self.result.call_function(
            ADD, *nodes.named_arguments(ADD, (product, self._as_floats(layer.residual)), {})
        )
        describe(total, product, multiply_adds=0, fused=(), error=None)
        return (
            self._convert(layer.node, total, "activation", **output)
            if any(x is not None for x in output.values())
            else total
        )

    def _affine(self, node: fx.Node) -> fx.Node:
        fields, scale_of = nodes.arguments(node), self.plan.scale_of
        residual, gate = fields.get("residual"), fields.get("gate")
        quantized = [source for source in fields["inputs"] if source in scale_of] + nodes.among(residual)
        return self._add(
            node,
            "affine",
            [self.uint8[source] if source in scale_of else self.floats[source] for source in fields["inputs"]],
            **{name: fields.get(name) for name in ("axis", "scale", "bias")},
            qparams=[self._qparams(source).tensor for source in quantized] or None,
            gate=gate and self._as_floats(gate),
            residual=residual and self._as_uint8(residual),
            **self._output(node),
        )

    def _fake_quantizer(self, node: fx.Node) -> fx.Node:
        source, wanted = nodes.first_input(node), self._qparams(node).tensor
        if self.plan.scale_of.get(source) is node:
            return self.uint8[source]
        if source in self.plan.scale_of:
            given = [self._qparams(source).tensor]
            return self._convert(node, self.uint8[source], "requantize", qparams=given, output_qparams=wanted)
        return self._convert(node, self.floats[source], "quantize", output_qparams=wanted)

    def _reader_of_uint8(self, node: fx.Node) -> fx.Node:
        source = nodes.first_input(node)
        made = self._copy_onto(node, self.uint8[source])
        if engine.kind(made) in ("avg_pool", "global_avg_pool"):
            nodes.update(made, qparams=[self._qparams(source).tensor])
        return made
