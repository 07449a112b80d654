"""Tells whether a model that was quantized in place still has the weights that its scales were measured with."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_ext._library import ops
from torch_ext._runtime.weights import fingerprint


def _slots(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Each parameter and buffer: its path, and the table that holds it under a name."""
    for path, module in model.named_modules(prefix=prefix):
        for table in (module._parameters, module._buffers):
            yield from ((f"{path}.{name}".lstrip("."), table, name) for name in table)


def checksums(model: nn.Module, prefix: str = "") -> dict[str, int]:
    """By path. They depend on the values alone, and so outlast copies and pickles."""
    tensors = {path: table[name] for path, table, name in _slots(model, prefix)}
    return {
        path: ops._checksum.default(tensor)
        for path, tensor in tensors.items()
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    }


class CalibratedWeights:
    def __init__(self, expected: dict[str, int]) -> None:
        self._expected = expected
        self._slots: list[tuple[Any, str]] = []
        self._latest: tuple[int, bool] | None = None  # a fingerprint, and the answer for it

    def are_in(self, model: nn.Module, same_modules: bool) -> bool:
        """With `same_modules`, it takes one fingerprint for as long as nothing changes."""
        if not same_modules or self._latest is None:
            self._slots = [(table, name) for path, table, name in _slots(model) if path in self._expected]
        now = fingerprint([tensor for table, name in self._slots if (tensor := table.get(name)) is not None])
        if self._latest is None or self._latest[0] != now:
            self._latest = now, self._expected.items() <= checksums(model).items()
        return self._latest[1]
