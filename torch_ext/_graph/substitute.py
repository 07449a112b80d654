"""Stands in for ATen's convolution and pooling while a model is captured.

ATen's shape functions guard on the parity of sizes, which would tie the graph to a few image sizes.
Ours add no such guard. Each stand-in returns None for a call that it does not know.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ext._arguments import int_list, named_padding
from torch_ext._graph.guards import SizeLog
from torch_ext._library import ops

FLOATS = (torch.float32, torch.float64)

# Operators that exist only during capture.
_library = torch.library.Library("torch_ext_capture", "DEF")
_library.define("relabel(Tensor input, SymInt[] sizes) -> Tensor")
_library.impl("relabel", lambda input, sizes: input.new_empty(sizes), "Meta")
RELABEL = torch.ops.torch_ext_capture.relabel.default  # gives a tensor's sizes other, equal expressions


def _is_batch(tensor: Tensor, dims: int, dtypes: tuple[torch.dtype, ...]) -> bool:
    return tensor.dim() == dims + 2 and tensor.dtype in dtypes and tensor.device.type == "cpu"


def _fixed(*values: Any) -> bool:
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return all(isinstance(item, int | str | None) for item in items)


def _per_dimension(value: Any, dims: int) -> list[int]:
    values = int_list(value)
    return values * dims if len(values) == 1 else values


def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    dims = weight.dim() - 2
    if not _is_batch(input, dims, FLOATS) or not _fixed(stride, padding, dilation, groups):
        return None
    stride, dilation = _per_dimension(stride, dims), _per_dimension(dilation, dims)
    if isinstance(padding, str):
        padding = named_padding("conv", padding, weight, dims, stride, dilation)
    else:
        padding = _per_dimension(padding, dims) * 2
    if dims == 2:
        return ops.packed_conv2d(input, weight, bias, stride, padding, dilation, groups)
    window = [1, *stride], [0, padding[0], 0, padding[1]], [1, *dilation]
    return ops.packed_conv2d(input.unsqueeze(2), weight.unsqueeze(2), bias, *window, groups).squeeze(2)


def _conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor | None:
    dims = weight.dim() - 2
    if not _is_batch(input, dims, (torch.float32,)) or not _fixed(stride, padding, output_padding, dilation):
        return None
    stride, padding, extra = (_per_dimension(value, dims) for value in (stride, padding, output_padding))
    if (
        groups != 1
        or set(int_list(dilation)) != {1}
        or any(s > k for s, k in zip(stride, weight.shape[2:], strict=True))
    ):
        return None
    if dims == 2:
        return ops.fused_conv_transpose2d(input, weight, bias, stride, padding, extra).contiguous()
    window = [1, *stride], [0, *padding], [0, *extra]
    return ops.fused_conv_transpose2d(input.unsqueeze(2), weight.unsqueeze(2), bias, *window).contiguous().squeeze(2)


def _max_pool(
    dims: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    if return_indices or not _is_batch(input, dims, FLOATS) or not _fixed(kernel_size, stride, padding, dilation):
        return None
    window = [_per_dimension(value, dims) for value in (kernel_size, stride or kernel_size, padding, dilation)]
    if dims == 2:
        return ops.max_pool2d(input, *window, ceil_mode)
    window = [[height, *values] for height, values in zip((1, 1, 0, 1), window, strict=True)]
    return ops.max_pool2d(input.unsqueeze(2), *window, ceil_mode).squeeze(2)


def _avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    if divisor_override or not _is_batch(input, 2, (torch.float32,)) or not _fixed(kernel_size, stride, padding):
        return None
    window = (_per_dimension(value, 2) for value in (kernel_size, stride or kernel_size, padding))
    return ops.avg_pool2d(input, *window, ceil_mode, count_include_pad).contiguous()


def _adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor | None:
    if _is_batch(input, 2, (torch.float32,)) and _fixed(output_size) and output_size in (1, (1, 1), [1, 1]):
        return ops.global_avg_pool2d(input)
    return None


def _view(input: Tensor, *shape: Any, **named: Any) -> Tensor | None:
    # A reshape takes any layout. It copies where a view would raise, so nothing that worked changes.
    return None if named or isinstance(shape[0], torch.dtype) else input.reshape(*shape)


# ATen's recurrent layers unroll over time when they infer their shape, which fixes the length. These
# operators have the same arguments, and are turned back into ATen's once the graph is captured.
RESTORED: dict[Any, Any] = {}


def _recurrent_shapes(input: Tensor, state: Any, *options: Any) -> tuple[Tensor, ...]:
    states, bidirectional = state if isinstance(state, list | tuple) else [state], options[5]
    output = input.new_empty(*input.shape[:2], states[0].size(2) * (2 if bidirectional else 1))
    return output, *map(torch.empty_like, states)


def _recurrent_stand_in(name: str) -> Callable[..., Any]:
    original = getattr(torch.ops.aten, name).input
    _library.define(str(original._schema).replace(f"aten::{name}.input", name))
    _library.impl(name, _recurrent_shapes, "Meta")
    stand_in = getattr(torch.ops.torch_ext_capture, name).default
    RESTORED[stand_in] = original
    return lambda *args: stand_in(*args) if isinstance(args[3], bool) else None  # not for packed sequences


STAND_INS: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv1d: _conv,
    torch.conv2d: _conv,
    torch.conv_transpose1d: _conv_transpose,
    torch.conv_transpose2d: _conv_transpose,
    F.max_pool1d: partial(_max_pool, 1),
    F.max_pool2d: partial(_max_pool, 2),
    torch.max_pool2d: partial(_max_pool, 2),
    F.avg_pool2d: _avg_pool2d,
    F.adaptive_avg_pool2d: _adaptive_avg_pool2d,
    Tensor.view: _view,
    **{getattr(torch, name): _recurrent_stand_in(name) for name in ("gru", "lstm", "rnn_tanh", "rnn_relu")},
}


# Their results alias nothing, so a relabelled copy can stand for them.
RESIZERS = (F.pad, torch.conv1d, torch.conv2d, F.max_pool1d, F.max_pool2d, F.avg_pool2d)
SLICERS = ("__getitem__", "split", "chunk", "tensor_split", "diagonal")
SHAPE_QUERIES = (
    *(Tensor.dim, Tensor.size, Tensor.__len__, Tensor.numel, torch.numel, F.interpolate),
    *(Tensor.shape.__get__, Tensor.ndim.__get__),  # type: ignore[attr-defined]
)


class Substitution(TorchFunctionMode):
    def __init__(self, log: SizeLog) -> None:
        super().__init__()
        self.log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SHAPE_QUERIES:
            self.log.note_shape_query()
        elif func in (torch.squeeze, Tensor.squeeze, Tensor.squeeze_):
            values: list[Any] = [*args, *kwargs.values()]
            source, dims = values[0], values[1:]
            chosen = [dim for value in dims for dim in int_list(value)] if dims else range(source.dim())
            self.log.note_squeeze([source.size(dim) for dim in chosen if source.dim()])
        with self.log.inside_operator(slicing=getattr(func, "__name__", "") in SLICERS):
            stands_in = func in STAND_INS and not torch.is_autocast_enabled("cpu")
            result = STAND_INS[func](*args, **kwargs) if stands_in else None
            result = func(*args, **kwargs) if result is None else result
            if isinstance(result, Tensor):
                result = self._with_short_sizes(result) if func in RESIZERS else result
                self.log.check_affordable(result.shape)
            return result

    def _with_short_sizes(self, tensor: Tensor) -> Tensor:
        sizes = [(size, self.log.shortened(size)) for size in tensor.shape]
        return tensor if all(old is new for old, new in sizes) else RELABEL(tensor, [new for _, new in sizes])
