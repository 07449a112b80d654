"""Modules that keep their weights packed between calls. Their `state_dict`s hold plain weights only."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from torch_ext import _arguments
from torch_ext._arguments import Ints, Padding
from torch_ext._runtime.weights import KeepsPackedWeights

__all__ = ["Conv2d", "QuantizedConv"]

_PACKED_QCONV = torch.ops.torch_ext.packed_qconv.default
_QCONV_OPERANDS = itemgetter(
    *(
        "input_scale",
        "input_zero_point",
        "weight",
        "weight_scale",
        "weight_zero_point",
        "bias",
        "output_scale",
        "output_zero_point",
    )
)


class Conv2d(KeepsPackedWeights, torch.nn.Conv2d):
    """A forward-only `torch.nn.Conv2d`: the same constructor, padding modes and `state_dict`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with torch.inference_mode(False):  # so that its weights can be loaded and converted outside that mode
            super().__init__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        unbatched = input.dim() == 3
        images = input.unsqueeze(0) if unbatched else input
        if self.padding_mode != "zeros":
            images = torch.nn.functional.pad(images, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = [0]
        elif isinstance(self.padding, str):
            left, right, top, bottom = self._reversed_padding_repeated_twice
            padding = [top, left, bottom, right]
        else:
            padding = list(self.padding)
        output = torch.ops.torch_ext.packed_conv2d(
            images, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )
        return output.squeeze(0) if unbatched else output


class QuantizedConv(KeepsPackedWeights):
    """`functional.qconv` as a module, in 1, 2 or 3 dimensions. It holds copies of the tensors that it is given."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor
    input_zero_point: Tensor

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor | float,
        *,
        input_scale: Tensor | float,
        input_zero_point: Tensor | int,
        weight_zero_point: Tensor | int | None = None,
        bias: Tensor | None = None,
        output_scale: Tensor | float | None = None,
        output_zero_point: Tensor | int | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        tensors = {
            "input_scale": input_scale,
            "input_zero_point": input_zero_point,
            "weight": weight,
            "weight_scale": weight_scale,
            "weight_zero_point": weight_zero_point,
            "bias": bias,
            "output_scale": output_scale,
            "output_zero_point": output_zero_point,
        }
        with torch.inference_mode(False):
            for name, value in tensors.items():
                dtype = torch.float32 if name.endswith("scale") else None
                self.register_buffer(
                    name, None if value is None else torch.as_tensor(value, dtype=dtype).detach().clone()
                )
        self.stride = _arguments.int_list(stride)
        self.dilation = _arguments.int_list(dilation)
        if isinstance(padding, str):
            self.padding = _arguments.named_padding(
                "qconv", padding, weight, weight.dim() - 2, self.stride, self.dilation
            )
        else:
            self.padding = _arguments.int_list(padding)
        self.groups = groups
        self.output_dtype = output_dtype

    def _eager_forward(self, input: Tensor) -> Tensor:
        """Eight attribute lookups are slow beside a small layer."""
        window = self.stride, self.padding, self.dilation, self.groups
        return _PACKED_QCONV(input, *_QCONV_OPERANDS(self._buffers), *window, output_dtype=self.output_dtype)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact test)
            if not self._parameters and not self._modules:  # nothing has replaced or parametrized a buffer
                return self._eager_forward(input)
        return torch.ops.torch_ext.packed_qconv(
            input,
            self.input_scale,
            self.input_zero_point,
            self.weight,
            self.weight_scale,
            self.weight_zero_point,
            self.bias,
            self.output_scale,
            self.output_zero_point,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            output_dtype=self.output_dtype,
        )

    def extra_repr(self) -> str:
        window = f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, groups={self.groups}"
        return f"weight={tuple(self.weight.shape)}, {window}"
