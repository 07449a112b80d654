from collections.abc import Mapping
from functools import partial
from typing import Any

import torch


def optimize(
    model: torch.nn.Module,
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    inplace: bool = False,
    precision: str = "float32",
    fallback: str = "warn",
) -> torch.nn.Module:
    """Puts a model's layers on our kernels. `example_inputs` is a tuple of positional arguments.

    With `inplace=True` the model itself gets faster, and is returned. An example only warms it up.
    Otherwise the result is a new module, which can be scripted and exported. `model` must then be in eval mode, and
    is left untouched. `torch_ext.report` says what was fused, what was left to PyTorch, and why.

    `precision="int16"` rounds the operands of matrix multiplications to 16 bits wherever that is faster.
    `precision="int8"` also rounds the weights of linear layers and embeddings to 8 bits. Neither needs data.
    """
    # torch.export and Dynamo take seconds to import.
    from torch_ext._frontend.observe import cloned
    from torch_ext._frontend.process import for_inference, our_turn
    from torch_ext._legacy.state_dicts import with_migration
    from torch_ext._legacy.submodules import accept_old_submodules
    from torch_ext._passes.precision import check_precision
    from torch_ext._runtime.copying_form import check_model, copy_with_graphs, materialize
    from torch_ext._runtime.in_place import accelerate

    check_precision("optimize", precision)
    if fallback not in ("warn", "error"):
        raise ValueError(f"optimize: fallback must be 'warn' or 'error', got {fallback!r}")
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    kwargs = dict(example_kwargs or {})
    check_model(model, "optimize", will_run=bool(args or kwargs or not inplace))
    if args or kwargs:
        materialize(model, args, kwargs)
    if inplace:
        accelerate(model, precision, fallback)
        if args or kwargs:
            with torch.no_grad():
                model(*cloned(args), **cloned(kwargs))
        return model
    if not args and not kwargs:
        raise ValueError("optimize: give an example, as in optimize(model, (x,)), or pass inplace=True")
    with our_turn(), for_inference():
        whole = copy_with_graphs(model, args, kwargs, keeps_original=True)
        whole.set_precision(precision)
        whole.fallback = fallback
        build = partial(with_migration, rounds=precision != "float32")
        return accept_old_submodules(whole.assemble(build), whole, precision, build)


def restore(model: torch.nn.Module) -> torch.nn.Module:
    """Undoes `optimize(model, inplace=True)`, and returns the model."""
    from torch_ext._runtime.in_place import release

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"restore: the model must be a torch.nn.Module, got {type(model).__name__}")
    if "_report_headline" in vars(model):
        raise ValueError("restore: this is a copy that optimize or quantize returned; the model itself is untouched")
    release(model)
    return model
