"""The tensors that graphs take as constants: tells when they have changed, and keeps equal ones once."""

import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_ext._library import ops


class Watch:
    """It holds no tensor, so that a model's memory goes with the model."""

    _all: ClassVar["weakref.WeakSet[Watch]"] = weakref.WeakSet()

    def __init__(self, weights: list[Tensor]) -> None:
        self._storages = {weight.untyped_storage()._cdata for weight in weights}
        self._fingerprint: int | None = ops._fingerprint.default(weights) if weights else 0
        self._all.add(self)

    def holds(self, weights: list[Tensor]) -> bool:
        return self._fingerprint == (ops._fingerprint.default(weights) if weights else 0)

    @classmethod
    def expire(cls, storages: Iterable[int] | None = None) -> None:
        """For writes that the fingerprint may miss. With no argument, all watches."""
        changed = None if storages is None else set(storages)
        for watch in list(cls._all):
            if changed is None or not changed.isdisjoint(watch._storages):
                watch._fingerprint = None


_folded: "weakref.WeakValueDictionary[Any, Tensor]" = weakref.WeakValueDictionary()


def interned(folded: Tensor) -> Tensor:
    """An equal tensor that another graph holds, or else this one. A model's graphs thus share their packed weights."""
    if folded.dtype not in (torch.float32, torch.int8) or folded.layout != torch.strided or folded.dim() < 2:
        return folded
    bits = folded.view(torch.int32) if folded.dtype == torch.float32 else folded
    known = _folded.setdefault((folded.dtype, folded.shape, folded.stride(), int(bits.sum(dtype=torch.int32))), folded)
    # Older releases of torch need this after a weak reference has been followed.
    known._fix_weakref()  # type: ignore[attr-defined]
    return known if known is folded or torch.equal(known.view(bits.dtype), bits) else folded
