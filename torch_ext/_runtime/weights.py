"""The tensors that graphs take as constants: tells when they have changed, and keeps equal ones once.

`bindings/fingerprint.cpp` reads a weight whole, and then trusts a write barrier on its storage.
"""

import gc
import sys
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext import _torch_compat as compat
from torch_ext._library import native, ops

# Reading this many bytes takes about as long as a search of Python's objects.
_next_search = 1 << 29


def arm_barriers(tensors: Iterable[Tensor]) -> None:
    """For tensors that no NumPy array and no DLPack capsule views."""
    if plain := [each for each in tensors if compat.plain_storage(each)]:
        ops._arm_barriers.default(plain)


def arm_barriers_if_due() -> None:
    """A weight that other tensors view, as those of a `state_dict` do, is read in each call until this has looked.

    An array holds its tensor from outside Python's containers, and a capsule adds to its count of users.
    """
    global _next_search
    if (read := native.bytes_read_for_other_holders()) < _next_search:
        return
    _next_search = read + (1 << 29)
    if gc.get_freeze_count():  # frozen objects cannot be listed
        return
    wanted, tensors, viewed = set(native.storages_with_other_holders()), [], set()
    for tensor, is_contained in native.instances_of(Tensor):
        if (storage := compat.plain_storage(tensor)) in wanted:
            tensors.append(tensor)
            if not is_contained or (not tensor.requires_grad and compat.use_count(tensor) > 1):
                viewed.add(storage)
    arm_barriers(each for each in tensors if compat.plain_storage(each) not in viewed)
    if viewed:  # they may stay so for good
        _next_search += read


def fingerprint(weights: list[Tensor]) -> int:
    """It changes whenever one of them does."""
    return ops._fingerprint.default(weights) if weights else 0


def forget_packings(weights: Iterable[Any]) -> None:
    """They are made again on next use. Those of all dead weights go too."""
    native.forget_weights(list(filter(None, map(compat.plain_storage, weights))))


def forget_packings_when_freed(weight: Tensor) -> None:
    if (address := compat.plain_storage(weight)) and address not in _awaited:
        _awaited[address] = weakref.ref(
            weight.untyped_storage(), partial(_forget, _awaited, native.forget_weights, address)
        )


_awaited: dict[int, Any] = {}


def _forget(awaited: dict[int, Any], forget: Any, address: int, _: Any) -> None:
    """It uses no global, since those may be gone at exit."""
    del awaited[address]
    forget([address])


class KeepsPackedWeights(torch.nn.Module):
    """A module whose own tensors may have packed copies, which go with it."""

    def __del__(self, is_exiting: Any = sys.is_finalizing) -> None:  # by then, this file's globals may be gone
        if not is_exiting():
            forget_packings([*vars(self).get("_parameters", {}).values(), *vars(self).get("_buffers", {}).values()])


_folded: "weakref.WeakValueDictionary[Any, Tensor]" = weakref.WeakValueDictionary()


def interned(folded: Tensor) -> Tensor:
    """An equal tensor that another graph holds, or else this one. A model's graphs thus share their packed weights."""
    if folded.dtype not in (torch.float32, torch.int8) or folded.layout != torch.strided or folded.dim() < 2:
        return folded
    bits = folded.view(torch.int32) if folded.dtype == torch.float32 else folded
    known = _folded.setdefault((folded.dtype, folded.shape, folded.stride(), int(bits.sum(dtype=torch.int32))), folded)
    compat.after_weak_reference(known)
    return known if known is folded or torch.equal(known.view(bits.dtype), bits) else folded
