"""Keeps, from one eager call to the next, what depends only on sizes and constants, such as a mask or a grid."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext import _torch_compat as compat
from torch_ext._runtime.weights import fingerprint

MOST_BYTES = 8 << 20  # of one value, at all of its sizes
MOST_SIZES = 512  # a decoder comes back to the same lengths in each sequence


class Memo:
    """It holds each value for some recent sizes. A copy or a pickle starts empty."""

    def __init__(self) -> None:
        self._known: dict[Any, dict[Any, Any]] = {}
        self._bytes = Counter[Any]()

    def __reduce__(self) -> Any:
        return Memo, ()

    def __call__(self, make: Callable[..., Any], buffers: list[Tensor], used: list[int], *sizes: Any) -> Any:
        if compat.dispatch_modes() or torch.is_autocast_enabled("cpu"):
            return make(buffers, *sizes)
        key = sizes, torch.get_default_dtype(), fingerprint([buffers[index] for index in used])
        known = self._known.setdefault(make, {})
        if (value := known.get(key)) is not None:
            return value
        value = make(buffers, *sizes)
        if (size := value.untyped_storage().nbytes() if isinstance(value, Tensor) else 0) <= MOST_BYTES:
            if len(known) >= MOST_SIZES or self._bytes[make] + size > MOST_BYTES:
                known.clear()
                self._bytes[make] = 0
            known[key] = value
            self._bytes[make] += size
        return value
