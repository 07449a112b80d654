"""`arange` in floats and `linspace`, for a length that is a size. PyTorch's own would fix that size."""

import math
from typing import Any

import torch
from torch import Tensor


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, torch.SymInt | torch.SymFloat)


def _ramp(start: Any, step: Any, length: Any, dtype: torch.dtype) -> Tensor:
    return (torch.arange(length, dtype=torch.float64) * step + start).to(dtype)


def arange(*args: Any, dtype: Any = None, device: Any = None, **named: Any) -> Tensor | None:
    bounds = dict(zip(("start", "end", "step") if len(args) + ("end" in named) > 1 else ("end",), args, strict=False))
    defaults: dict[str, Any] = {"start": 0, "end": None, "step": 1}
    start, end, step, *others = (defaults | bounds | named).values()
    values = (start, end, step)
    if others or not all(map(_is_number, values)) or all(type(value) in (int, float) for value in values):
        return None
    dtype = dtype or torch.get_default_dtype()
    if not any(isinstance(value, float | torch.SymFloat) for value in values) or not dtype.is_floating_point:
        return None
    whole = [int(value) if type(value) is float and value.is_integer() else value for value in values]
    if not any(isinstance(value, float | torch.SymFloat) for value in whole):
        return torch.arange(*whole, dtype=dtype, device=device)
    if type(start) in (int, float) and type(step) in (int, float) and isinstance(end, torch.SymInt):
        unit = max(start.as_integer_ratio()[1], step.as_integer_ratio()[1])
        if unit <= 1024 and step > 0:  # floats count such steps exactly, and rules on sizes can hold only integers
            rise = int(step * unit)
            return _ramp(start, step, (end * unit + (rise - 1 - int(start * unit))) // rise, dtype)
    return _ramp(start, step, math.ceil((end - start) / step), dtype)


def linspace(
    start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **others: Any
) -> Tensor | None:
    dtype = dtype or torch.get_default_dtype()
    is_plain = not others and _is_number(start) and _is_number(end) and dtype.is_floating_point
    if not is_plain or not isinstance(steps, torch.SymInt):
        return None
    # A tensor, since export would take max(steps - 1, 1) for steps - 1.
    gaps = torch.scalar_tensor(steps - 1, dtype=torch.float64).clamp(min=1)
    return _ramp(start, (end - start) / gaps, steps, dtype)
