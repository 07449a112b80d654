"""Puts convolution and pooling on our operators. A 1-D layer runs as an image of height 1."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._arguments import int_list, named_padding
from torch_ext._library import ops
from torch_ext._passes import nodes
from torch_ext._passes.nodes import require

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float64)


def batch_of(node: fx.Node, dims: int, *dtypes: torch.dtype) -> fx.Node:
    source = nodes.first_input(node)
    nodes.require_dtype(node, *dtypes)
    require(isinstance(source, fx.Node), "its input is a constant")
    nodes.require_sure_rank(source)
    require(len(nodes.shape(source)) == dims + 2, "its input has no batch dimension")
    return source


def window_of(node: fx.Node, dims: int, name: str, unit: int, otherwise: str = "") -> list[int]:
    """An argument for each dimension of the image. `unit` is what it is along a height of 1."""
    value: Any = node.kwargs[name] if node.kwargs[name] != [] or not otherwise else node.kwargs[otherwise]
    require(not nodes.among(value), f"its {name} depends on a size")
    values = int_list(value)
    return [unit] * (2 - dims) + (values * dims if len(values) == 1 else values)


def _on_image(node: fx.Node, dims: int, target: Any, *arguments: Any) -> fx.Node:
    source = nodes.first_input(node)
    if dims == 2:
        return nodes.add(node, target, source, *arguments)
    (batch, inputs, length), (_, outputs, result_length) = nodes.shape(source), nodes.shape(node)
    image = nodes.add(node, aten.unsqueeze.default, source, 2, sizes=(batch, inputs, 1, length))
    layer = nodes.add(node, target, image, *arguments, sizes=(batch, outputs, 1, result_length))
    return nodes.add(node, aten.squeeze.dim, layer, 2)


def _conv(dims: int, node: fx.Node) -> fx.Node:
    batch_of(node, dims, *FLOATS)
    values: Any = node.kwargs
    weight, bias, groups = values["weight"], values["bias"], values["groups"]
    require(isinstance(groups, int), "its groups depend on a size")
    stride, dilation = window_of(node, dims, "stride", 1), window_of(node, dims, "dilation", 1)
    if isinstance(weight, fx.Node):  # it is packed in every call, since nothing tells when it changes
        require(dims == 2 and not isinstance(values["padding"], str), "its weight is computed in each call")
        padding = window_of(node, dims, "padding", 0)
        return _on_image(node, dims, ops.conv2d.default, weight, bias, stride, padding, dilation, groups)
    weight = weight if dims == 2 else weight.unsqueeze(2)
    if isinstance(values["padding"], str):
        padding = named_padding("conv", values["padding"], weight, 2, stride, dilation)
    else:
        padding = window_of(node, dims, "padding", 0) * 2
    return _on_image(node, dims, ops.packed_conv2d.default, weight, bias, stride, padding, dilation, groups)


def _conv_transpose(dims: int, node: fx.Node) -> fx.Node:
    batch_of(node, dims, torch.float32)
    weight: Any = node.kwargs["weight"]
    require(isinstance(weight, Tensor), "its weight is computed in each call")
    require(node.kwargs["groups"] == 1, "it has groups")
    require(window_of(node, dims, "dilation", 1) == [1, 1], "it is dilated")
    weight = weight if dims == 2 else weight.unsqueeze(2)
    stride, padding, extra = (
        window_of(node, dims, name, unit) for name, unit in (("stride", 1), ("padding", 0), ("output_padding", 0))
    )
    require(all(s <= k for s, k in zip(stride, weight.shape[2:], strict=True)), "its stride exceeds its kernel")
    return _on_image(
        node, dims, ops.fused_conv_transpose2d.default, weight, node.kwargs["bias"], stride, padding, extra
    )


def pool_window(node: fx.Node, dims: int) -> list[list[int]]:
    return [
        window_of(node, dims, "kernel_size", 1),
        window_of(node, dims, "stride", 1, otherwise="kernel_size"),
        window_of(node, dims, "padding", 0),
    ]


def _max_pool(dims: int, node: fx.Node) -> fx.Node:
    batch_of(node, dims, *FLOATS)
    window = [*pool_window(node, dims), window_of(node, dims, "dilation", 1)]
    return _on_image(node, dims, ops.max_pool2d.default, *window, node.kwargs["ceil_mode"])


def _avg_pool(node: fx.Node) -> fx.Node:
    batch_of(node, 2, torch.float32)
    require(node.kwargs["divisor_override"] is None, "it overrides the divisor")
    options = node.kwargs["ceil_mode"], node.kwargs["count_include_pad"]
    return _on_image(node, 2, ops.avg_pool2d.default, *pool_window(node, 2), *options)


def _adaptive_avg_pool(node: fx.Node) -> fx.Node:
    batch_of(node, 2, torch.float32)
    require(window_of(node, 2, "output_size", 1) == [1, 1], "its output is larger than one pixel")
    return _on_image(node, 2, ops.global_avg_pool2d.default)


RULES: dict[Any, nodes.Rule] = {
    aten.conv1d.default: partial(_conv, 1),
    aten.conv1d.padding: partial(_conv, 1),
    aten.conv2d.default: partial(_conv, 2),
    aten.conv2d.padding: partial(_conv, 2),
    aten.conv_transpose1d.default: partial(_conv_transpose, 1),
    aten.conv_transpose2d.input: partial(_conv_transpose, 2),
    aten.max_pool1d.default: partial(_max_pool, 1),
    aten.max_pool2d.default: partial(_max_pool, 2),
    aten.avg_pool2d.default: _avg_pool,
    aten.adaptive_avg_pool2d.default: _adaptive_avg_pool,
}


def lower_windows(graph: fx.Graph) -> None:
    nodes.apply_rules(graph, RULES)
