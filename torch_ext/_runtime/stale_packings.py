"""Drops packed weights when the cache itself cannot tell that they are stale or dead."""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_ext._library import native
from torch_ext._runtime.weights import Watch


def _storages(weights: Any) -> list[int]:
    plain = (weight for weight in weights if type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.is_cpu)
    return [weight.untyped_storage()._cdata for weight in plain if torch._C._has_storage(weight)]


def forget_packings(weights: Any) -> None:
    """They are made again on next use."""
    for storage in _storages(weights):
        native.forget_weight(storage)


class KeepsPackedWeights(torch.nn.Module):
    """A module whose own tensors may have packed copies."""

    def _forget_packings(self) -> None:
        forget_packings([*self.__dict__.get("_parameters", {}).values(), *self.__dict__.get("_buffers", {}).values()])

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._forget_packings()  # inference tensors have no version for the load to bump
        super()._load_from_state_dict(*args, **kwargs)

    def __del__(self) -> None:
        if torch is not None and native is not None:  # both are gone late in the interpreter's exit
            self._forget_packings()


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # Fused optimizers, and those that write through .data, bump no version.
    if not torch.compiler.is_compiling():
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        forget_packings(weights)
        Watch.expire(_storages(weights))


register_optimizer_step_post_hook(_after_optimizer_step)
