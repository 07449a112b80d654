"""Tells when the tensors that a graph took as constants have changed."""

import weakref
from collections.abc import Iterable
from typing import ClassVar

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
