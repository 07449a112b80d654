"""Operators that exist only during capture, and are turned back into ATen's once it is over.

ATen's shape functions for windows guard on the parity of sizes, which would tie the graph to a few image sizes, and
its recurrent layers unroll over time, which fixes the length. These take the same arguments, and add no such guard.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext import _torch_compat as compat
from torch_ext._arguments import int_list
from torch_ext._fx.nodes import named_arguments

aten = torch.ops.aten
_library = torch.library.Library("torch_ext_capture", "DEF")
_library.define("relabel(Tensor input, SymInt[] sizes) -> Tensor")
_library.impl("relabel", lambda input, sizes: input.new_empty(sizes), "Meta")
RELABEL = torch.ops.torch_ext_capture.relabel.default  # gives a tensor's sizes other, equal expressions
RESTORED: dict[Any, Any] = {}


def _each(values: Any, dims: int) -> list[Any]:
    return list(values) * dims if len(values) == 1 else list(values)


def _conv_shape(
    input: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    dims = weight.dim() - 2
    compat.check(input.size(-dims - 1) == weight.size(1) * groups)
    sizes = list(input.shape[-dims:])
    if padding != "same":
        padding = [0] if padding == "valid" else padding
        windows = zip(
            sizes, weight.shape[2:], *(_each(each, dims) for each in (stride, padding, dilation)), strict=True
        )
        sizes = [(size + (2 * p - d * (taps - 1) - 1)) // s + 1 for size, taps, s, p, d in windows]
    return input.new_empty([*input.shape[: -dims - 1], weight.size(0), *sizes])


def _transposed_shape(
    input: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> Tensor:
    dims = weight.dim() - 2
    compat.check(input.size(-dims - 1) == weight.size(0))
    options = (_each(each, dims) for each in (stride, padding, extra, dilation))
    windows = zip(input.shape[-dims:], weight.shape[2:], *options, strict=True)
    sizes = [(size - 1) * s + (d * (taps - 1) + 1 + e - 2 * p) for size, taps, s, p, e, d in windows]
    return input.new_empty([*input.shape[: -dims - 1], weight.size(1) * groups, *sizes])


def _pool_shape(
    dims: int, input: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Tensor:
    sizes = []
    options = (_each(each, dims) for each in (kernel, stride or kernel, padding, dilation))
    for size, taps, s, p, d in zip(input.shape[-dims:], *options, strict=True):
        span = (taps - 1) * d + 1
        overhang = torch.sym_min(s - 1, span - 1 - p) if ceil_mode else 0  # a last window, if it starts inside
        sizes.append((size + (2 * p + overhang - span)) // s + 1)
    return input.new_empty([*input.shape[:-dims], *sizes])


def _average_shape(
    dims: int, input: Tensor, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, *_: Any
) -> Tensor:
    return _pool_shape(dims, input, kernel, stride, padding, [1], ceil_mode)


def _adaptive_shape(input: Tensor, sizes: Any) -> Tensor:
    return input.new_empty([*input.shape[:-2], *_each(sizes, 2)])


def _recurrent_shapes(input: Tensor, state: Any, *options: Any) -> tuple[Tensor, ...]:
    states, bidirectional = state if isinstance(state, list | tuple) else [state], options[5]
    output = input.new_empty(*input.shape[:2], states[0].size(2) * (2 if bidirectional else 1))
    return output, *map(torch.empty_like, states)


def _shape_only(original: Any, shape: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is called like the torch function behind `original`."""
    name = original.__name__.replace(".", "_")
    arguments = compat.schema_of(original).arguments
    _library.define(name + re.sub(r"\bint\[", "SymInt[", "(" + str(compat.schema_of(original)).partition("(")[2]))
    _library.impl(name, lambda *args: shape(*named_arguments(original, args, {})[1].values()), "Meta")
    operator = getattr(torch.ops.torch_ext_capture, name).default
    RESTORED[operator] = original

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs = {arguments[0].name if key == "input" else key: value for key, value in kwargs.items()}
        values = named_arguments(original, args, kwargs)[1]
        for each in arguments:
            if str(each.type) == "List[int]":
                value = values[each.name]
                listed = [] if value is None else [value] if isinstance(value, torch.SymInt) else int_list(value)
                values[each.name] = listed * (each.N or 1) if len(listed) == 1 else listed
        return operator(*values.values())

    return call


def _conv(packet: Any) -> Callable[..., Any]:
    numbers, named = _shape_only(packet.default, _conv_shape), _shape_only(packet.padding, _conv_shape)

    def call(*args: Any, **kwargs: Any) -> Any:
        is_named = any(isinstance(value, str) for value in (*args, *kwargs.values()))
        return (named if is_named else numbers)(*args, **kwargs)

    return call


def _max_pool(original: Any, dims: int) -> Callable[..., Any]:
    pool = _shape_only(original, partial(_pool_shape, dims))
    return lambda *args, return_indices=False, **kwargs: None if return_indices else pool(*args, **kwargs)


def _adaptive_pool() -> Callable[..., Any]:
    pool = _shape_only(aten.adaptive_avg_pool2d.default, _adaptive_shape)

    def call(input: Tensor, output_size: Any) -> Any:
        sizes = output_size if isinstance(output_size, list | tuple) else [output_size] * 2
        return pool(input, [input.size(dim - 2) if size is None else size for dim, size in enumerate(sizes)])

    return call


def _recurrent(name: str) -> Callable[..., Any]:
    layer = _shape_only(getattr(aten, name).input, _recurrent_shapes)
    return lambda *args: layer(*args) if isinstance(args[3], bool) else None  # not for packed sequences


# Each returns None for a call that it does not know.
SHAPE_ONLY: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, f"conv{dims}d"): _conv(getattr(aten, f"conv{dims}d")) for dims in (1, 2, 3)},
    torch.conv_transpose1d: _shape_only(aten.conv_transpose1d.default, _transposed_shape),
    torch.conv_transpose2d: _shape_only(aten.conv_transpose2d.input, _transposed_shape),
    torch.conv_transpose3d: _shape_only(aten.conv_transpose3d.input, _transposed_shape),
    **dict.fromkeys([F.max_pool1d, torch.max_pool1d], _max_pool(aten.max_pool1d.default, 1)),
    **dict.fromkeys([F.max_pool2d, torch.max_pool2d], _max_pool(aten.max_pool2d.default, 2)),
    **dict.fromkeys([F.max_pool3d, torch.max_pool3d], _max_pool(aten.max_pool3d.default, 3)),
    F.avg_pool2d: _shape_only(aten.avg_pool2d.default, partial(_average_shape, 2)),
    F.adaptive_avg_pool2d: _adaptive_pool(),
    **{getattr(torch, name): _recurrent(name) for name in ("gru", "lstm", "rnn_tanh", "rnn_relu")},
}
