"""Drops packed weights when the cache itself cannot tell that they are stale or dead."""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_ext._library import native


def forget_packings(weights: Any) -> None:
    """They are made again on next use."""
    for weight in weights:
        if type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.is_cpu and torch._C._has_storage(weight):
            native.forget_weight(weight.untyped_storage()._cdata)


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
        forget_packings(weight for group in optimizer.param_groups for weight in group["params"])


register_optimizer_step_post_hook(_after_optimizer_step)
