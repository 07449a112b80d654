"""Follows the values of a call's inputs through its operators, to find what depends on more than their sizes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ext._fx.layouts import tensors_anywhere_in, tensors_in
from torch_ext._torch_compat import TorchDispatchMode

aten = torch.ops.aten
TAKE_ONLY_SIZES = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
)
READS_WITHOUT_AN_OPERATOR = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


def _shows_values(func: Any, args: Any) -> bool:
    """True if Python learns of them, from a number or from the size of the result."""
    if func is aten.index.Tensor:
        return any(each.dtype in (torch.bool, torch.uint8) for each in tensors_in(args[1]))
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


class InputFlow(TorchDispatchMode):
    def __init__(self, inputs: Any, on_read: Callable[[], None]) -> None:
        super().__init__()
        self._storages = weakref.WeakSet(each.untyped_storage() for each in tensors_anywhere_in(inputs))
        self.on_read = on_read

    def reaches(self, value: Any) -> bool:
        return any(each.untyped_storage() in self._storages for each in tensors_anywhere_in(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket not in TAKE_ONLY_SIZES and self.reaches((args, kwargs)):
            self._storages.update(each.untyped_storage() for each in tensors_in(result))
            if _shows_values(func, args):
                self.on_read()
        return result


class _Reads(TorchFunctionMode):
    def __init__(self, flow: InputFlow) -> None:
        super().__init__()
        self._flow = flow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in READS_WITHOUT_AN_OPERATOR and self._flow.reaches(args):
            self._flow.on_read()
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def following(inputs: Any, on_read: Callable[[], None]) -> Iterator[InputFlow]:
    """`on_read` is called where such values reach Python, beyond which they cannot be followed."""
    flow = InputFlow(inputs, on_read)
    with flow, _Reads(flow):
        yield flow
