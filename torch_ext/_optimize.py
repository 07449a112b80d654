from collections.abc import Mapping
from typing import Any

import torch


def optimize(
    model: torch.nn.Module, example_inputs: Any = (), example_kwargs: Mapping[str, Any] | None = None
) -> torch.nn.Module:
    """Returns a new, faster module that is called like `model`, at any batch size and resolution.

    `model` must be in eval mode, and is left untouched. `example_inputs` is a tuple of positional arguments.
    The result's `report` says what was fused, what was left to PyTorch, and why.
    """
    # torch.export takes a second to import.
    from torch_ext._capture.partition import check_model, partition
    from torch_ext._capture.process import our_turn

    check_model(model, "optimize")
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    if not args and not example_kwargs:
        raise ValueError("optimize: give an example to run the model on, as in optimize(model, (x,))")
    with our_turn():
        return partition(model, args, dict(example_kwargs or {})).assemble()
