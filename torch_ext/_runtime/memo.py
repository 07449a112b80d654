"""Keeps, from one eager call to the next, what depends only on sizes and constants, such as a mask or a grid."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext import _torch_compat as compat
from torch_ext._runtime.weights import fingerprint

LARGEST_KEPT = 8 << 20  # bytes of one value


class Memo:
    """It holds each value for the latest sizes. A copy or a pickle starts empty."""

    def __init__(self) -> None:
        self._latest: dict[Any, tuple[Any, Any]] = {}

    def __reduce__(self) -> Any:
        return Memo, ()

    def __call__(self, make: Callable[..., Any], buffers: list[Tensor], used: list[int], *sizes: Any) -> Any:
        if compat.dispatch_modes() or torch.is_autocast_enabled("cpu"):
            return make(buffers, *sizes)
        key = sizes, torch.get_default_dtype(), fingerprint([buffers[index] for index in used])
        known = self._latest.get(make)
        if known is not None and known[0] == key:
            return known[1]
        value = make(buffers, *sizes)
        if not isinstance(value, Tensor) or value.untyped_storage().nbytes() <= LARGEST_KEPT:
            self._latest[make] = key, value
        return value
