"""The operators behind PyTorch's own signatures. Each function can be called from TorchScript too."""

import math

import torch
from torch import Tensor

from torch_ext import _arguments, _library  # noqa: F401  (_library registers the operators)
from torch_ext._arguments import Floats, Ints, Padding

__all__ = [
    *("baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "conv_int8", "conv_transpose1d", "conv_transpose2d"),
    *("conv_transpose3d", "group_norm", "interpolate", "layer_norm", "linear", "max_pool2d", "qconv", "rms_norm"),
    *("scaled_dot_product_attention", "softmax"),
]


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


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Like `torch.nn.functional.conv3d`."""
    batch = input.unsqueeze(0) if input.dim() == 4 else input
    strides, dilations = _arguments.int_list(stride), _arguments.int_list(dilation)
    if isinstance(padding, str):
        sides = _arguments.named_padding("conv3d", padding, weight, 3, strides, dilations)
    else:
        sides = _arguments.int_list(padding)
    output = torch.ops.torch_ext.conv3d(batch, weight, bias, strides, sides, dilations, groups)
    return output.squeeze(0) if input.dim() == 4 else output


def _conv_transpose(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Tensor:
    unbatched = input.dim() == dims + 1
    batch = input.unsqueeze(0) if unbatched else input
    strides, paddings = _arguments.int_list(stride), _arguments.int_list(padding)
    extras, dilations = _arguments.int_list(output_padding), _arguments.int_list(dilation)
    if dims == 1:
        output = torch.ops.torch_ext.conv_transpose1d(batch, weight, bias, strides, paddings, extras, groups, dilations)
    elif dims == 2:
        output = torch.ops.torch_ext.conv_transpose2d(batch, weight, bias, strides, paddings, extras, groups, dilations)
    else:
        output = torch.ops.torch_ext.conv_transpose3d(batch, weight, bias, strides, paddings, extras, groups, dilations)
    return output.squeeze(0) if unbatched else output


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """Like `torch.nn.functional.conv_transpose1d`."""
    return _conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """Like `torch.nn.functional.conv_transpose2d`."""
    return _conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """Like `torch.nn.functional.conv_transpose3d`."""
    return _conv_transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Like `torch.nn.functional.linear`."""
    if weight.dim() == 1:
        return torch.ops.torch_ext.linear(
            input, weight.unsqueeze(0), None if bias is None else bias.reshape(1)
        ).squeeze(-1)
    if bias is not None and bias.numel() == 1 and weight.dim() == 2:
        bias = bias.reshape(1).expand(weight.size(0))
    return torch.ops.torch_ext.linear(input, weight, bias)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Like `torch.nn.functional.scaled_dot_product_attention`, without dropout."""
    if dropout_p != 0:
        raise NotImplementedError(f"scaled_dot_product_attention: dropout is not offered, got dropout_p={dropout_p}")
    return torch.ops.torch_ext.scaled_dot_product_attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)


def layer_norm(
    input: Tensor, normalized_shape: Ints, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Like `torch.nn.functional.layer_norm`."""
    return torch.ops.torch_ext.layer_norm(input, _arguments.int_list(normalized_shape), weight, bias, eps)


def rms_norm(input: Tensor, normalized_shape: Ints, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Like `torch.nn.functional.rms_norm`."""
    return torch.ops.torch_ext.rms_norm(input, _arguments.int_list(normalized_shape), weight, eps)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Like `torch.nn.functional.group_norm`."""
    return torch.ops.torch_ext.group_norm(input, num_groups, weight, bias, eps)


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """Like `torch.nn.functional.softmax`."""
    if dim is None:
        dim = 0 if input.dim() in (0, 1, 3) else 1
    return torch.ops.torch_ext.softmax(input if dtype is None else input.to(dtype), dim)


def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Floats | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Like `torch.nn.functional.interpolate`, in its nearest and linear modes."""
    dims, linear_modes = input.dim() - 2, ["linear", "bilinear", "trilinear"]
    if antialias:
        raise NotImplementedError("interpolate: antialias is not offered")
    if mode in linear_modes:
        if linear_modes.index(mode) + 1 != dims:
            raise NotImplementedError(
                f"interpolate: mode '{mode}' takes {linear_modes.index(mode) + 3}-D input, got {input.dim()}-D"
            )
        mode = "linear"
    elif mode not in ("nearest", "nearest-exact"):
        raise NotImplementedError(f"interpolate: mode '{mode}' is not offered; nearest and the linear ones are")
    elif align_corners is not None:
        raise ValueError("interpolate: align_corners needs a linear mode")
    factors: list[float] | None = None
    if size is not None and scale_factor is None:
        sizes = _arguments.int_list(size)
        sizes = sizes * dims if len(sizes) == 1 else sizes
    elif size is None and scale_factor is not None:
        given = _arguments.float_list(scale_factor)
        given = given * dims if len(given) == 1 else given
        if len(given) != dims:
            raise ValueError(f"interpolate: scale_factor must hold one value, or {dims}, got {given}")
        sizes = [math.floor(input.size(dim + 2) * given[dim]) for dim in range(dims)]
        if recompute_scale_factor is None or not recompute_scale_factor:
            factors = given
            if torch.jit.is_tracing():  # it would record the sizes as constants
                sizes = sizes[:0]
    else:
        raise ValueError("interpolate: give either size or scale_factor")
    return torch.ops.torch_ext.interpolate(input, sizes, factors, mode, align_corners is not None and align_corners)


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
