"""How much work a traced node stands for, at the sizes that it was traced with."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torch_ext import _torch_compat as compat
from torch_ext._fx.einsum import contraction
from torch_ext._fx.layouts import known_size, tensors_in

LEFT_FACTORS = {"matmul": "self", "mm": "self", "bmm": "self", "addmm": "mat1", "baddbmm": "batch1"}


def _elements(sizes: Any) -> int:
    return math.prod(map(known_size, sizes))


def of_operator(name: str, arguments: Mapping[str, Any], result: Any) -> int:
    """Of ATen's operator `name`. Only products count."""
    if name in LEFT_FACTORS:
        return _elements([*result.shape, *arguments[LEFT_FACTORS[name]].shape[-1:]])
    if name == "einsum":
        found = contraction(arguments["equation"], [list(map(known_size, x.shape)) for x in arguments["tensors"]])
        return math.prod(found.sizes.values()) if found else 0
    if name in ("linear", "conv1d", "conv2d", "conv3d"):
        return _elements([*result.shape, *arguments["weight"].shape[1:]])
    if name.startswith("conv_transpose"):
        return _elements([*arguments["input"].shape, *arguments["weight"].shape[1:]])
    if name == "scaled_dot_product_attention":
        return 2 * _elements([*result.shape, arguments["key"].shape[-2]])
    if name in (
        "lstm",
        "gru",
        "rnn_tanh",
        "rnn_relu",
        "_native_multi_head_attention",
        "_transformer_encoder_layer_fwd",
    ):
        source, *others = tensors_in(list(arguments.values()))
        return _elements(source.shape[:-1]) * sum(_elements(each.shape) for each in others if each.dim() == 2)
    return 0


def elements(result: Any) -> int:
    return sum(_elements(each.shape) for each in tensors_in(result))


def of_layer(module: nn.Module, args: Any, result: Any) -> int:
    """Of one call, if the module is a convolution or a linear layer."""
    if not (isinstance(module, nn.Linear | compat.ConvNd) and args and isinstance(result, Tensor)):
        return 0
    if isinstance(module, nn.Linear):
        return result.numel() * module.in_features
    pixels, channels = (args[0], module.out_channels) if module.transposed else (result, module.in_channels)
    return pixels.numel() * math.prod(module.kernel_size) * channels // module.groups
