"""The operators behind PyTorch's own signatures. Each function can be called from TorchScript too."""

import torch
from torch import Tensor

from torch_ext import _arguments, _library  # noqa: F401  (_library registers the operators)
from torch_ext._arguments import Ints, Padding

__all__ = ["baddbmm", "bmm", "conv1d", "conv2d", "conv_int8", "max_pool2d", "qconv"]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Like `torch.nn.functional.conv2d`."""
    unbatched = input.dim() == 3
    images = input.unsqueeze(0) if unbatched else input
    strides, dilations = _arguments.int_list(stride), _arguments.int_list(dilation)
    if isinstance(padding, str):
        sides = _arguments.named_padding("conv2d", padding, weight, 2, strides, dilations)
        paddings = sides[:2]
        if paddings != sides[2:]:  # an even filter has one more at the end
            images = torch.constant_pad_nd(images, [0, sides[3] - sides[1], 0, sides[2] - sides[0]])
    else:
        paddings = _arguments.int_list(padding)
    output = torch.ops.torch_ext.conv2d(images, weight, bias, strides, paddings, dilations, groups)
    return output.squeeze(0) if unbatched else output


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Like `torch.nn.functional.conv1d`: `conv2d` at height 1."""
    if input.dim() not in (2, 3) or weight.dim() != 3:
        raise RuntimeError(
            f"conv1d: input must be 2-D or 3-D and weight 3-D, got sizes {input.shape} and {weight.shape}"
        )
    rows, filters = input.unsqueeze(-2), weight.unsqueeze(2)
    strides = [1, _arguments.only_value("conv1d: stride", stride)]
    dilations = [1, _arguments.only_value("conv1d: dilation", dilation)]
    if isinstance(padding, str):
        return conv2d(rows, filters, bias, strides, padding, dilations, groups).squeeze(-2)
    paddings = [0, _arguments.only_value("conv1d: padding", padding)]
    return conv2d(rows, filters, bias, strides, paddings, dilations, groups).squeeze(-2)


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Like `torch.nn.functional.max_pool2d`, without indices."""
    if return_indices:
        raise RuntimeError(
            "max_pool2d: return_indices is not supported; use torch.nn.functional.max_pool2d for indices"
        )
    unbatched = input.dim() == 3
    kernel = _arguments.int_list(kernel_size)
    output = torch.ops.torch_ext.max_pool2d(
        input.unsqueeze(0) if unbatched else input,
        kernel,
        kernel if stride is None else _arguments.int_list(stride),
        _arguments.int_list(padding),
        _arguments.int_list(dilation),
        ceil_mode,
    )
    return output.squeeze(0) if unbatched else output


def bmm(input: Tensor, mat2: Tensor, out: Tensor | None = None) -> Tensor:
    """Like `torch.bmm`."""
    return _arguments.deliver("bmm", torch.ops.torch_ext.bmm(input, mat2), out)


def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    beta: int | float = 1,
    alpha: int | float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Like `torch.baddbmm`."""
    result = torch.ops.torch_ext.baddbmm(input, batch1, batch2, beta=float(beta), alpha=float(alpha))
    return _arguments.deliver("baddbmm", result, out)


def conv_int8(
    input: Tensor,
    weight: Tensor,
    input_zero_point: Tensor | int,
    weight_zero_point: Tensor | int | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """The exact int32 sums of (input - input_zero_point) * (weight - weight_zero_point)."""
    return torch.ops.torch_ext.conv_int8(
        input,
        weight,
        _arguments.zero_point_tensor(input_zero_point),
        None if weight_zero_point is None else _arguments.zero_point_tensor(weight_zero_point),
        _arguments.int_list(stride),
        _arguments.int_list(padding),
        _arguments.int_list(dilation),
        groups,
    )


def qconv(
    input: Tensor,
    input_scale: Tensor | float,
    input_zero_point: Tensor | int,
    weight: Tensor,
    weight_scale: Tensor | float,
    weight_zero_point: Tensor | int | None = None,
    bias: Tensor | None = None,
    output_scale: Tensor | float | None = None,
    output_zero_point: Tensor | int | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`conv_int8`, scaled and requantized. Without `output_scale` the result is float32."""
    return torch.ops.torch_ext.qconv(
        input,
        _arguments.scale_tensor(input_scale),
        _arguments.zero_point_tensor(input_zero_point),
        weight,
        _arguments.scale_tensor(weight_scale),
        None if weight_zero_point is None else _arguments.zero_point_tensor(weight_zero_point),
        bias,
        None if output_scale is None else _arguments.scale_tensor(output_scale),
        None if output_zero_point is None else _arguments.zero_point_tensor(output_zero_point),
        _arguments.int_list(stride),
        _arguments.int_list(padding),
        _arguments.int_list(dilation),
        groups,
        output_dtype=output_dtype,
    )
