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
    """Makes a model run on torch_ext's kernels.

    Args:
        model: A module on the CPU. It must be in eval mode if an example is given.
        example_inputs: The positional arguments of one call, as a tuple. A copy needs an example. In place, an example
            only warms the model up.
        example_kwargs: The keyword arguments of that call.
        inplace: If true, the model itself gets faster, and keeps its class and methods. Its first call compiles it.
            Otherwise the model is left untouched, and you get a copy that can be scripted and exported.
        precision: "float32" matches PyTorch's results. "int16" rounds the operands of matrix multiplications to 16
            bits wherever that is faster. "int8" also rounds the weights of linear layers and embeddings to 8 bits.
            None of them needs data.
        fallback: With "warn", PyTorch runs the layers that our kernels cannot, and `report` lists them. With
            "error", such a layer raises.

    Returns:
        The model itself if `inplace` is true, and otherwise the copy.

    Raises:
        TypeError: The model is no `torch.nn.Module`, or is already TorchScript.
        ValueError: An option is unknown, a copy has no example, or the model is in training mode or not on the CPU.
        RuntimeError: `fallback` is "error", and a layer would run in PyTorch. In place, the model's call raises it.

    Example:
        >>> model = torch.nn.Linear(8, 4).eval()
        >>> fast = torch_ext.optimize(model, inplace=True)
        >>> result = fast(torch.randn(2, 8))
    """
    # torch.export and Dynamo take seconds to import.
    from torch_ext._frontend.observe import cloned
    from torch_ext._frontend.process import for_inference, our_turn
    from torch_ext._fx.errors import check_fallback
    from torch_ext._legacy.state_dicts import with_migration
    from torch_ext._legacy.submodules import accept_old_submodules
    from torch_ext._passes.precision import check_precision
    from torch_ext._runtime.copying_form import check_model, copy_with_graphs, materialize
    from torch_ext._runtime.in_place import accelerate

    check_precision("optimize", precision)
    check_fallback("optimize", fallback)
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
    """Undoes `optimize` or `quantize` with `inplace=True`, and frees the memory that they took.

    Args:
        model: The module that was optimized. Any other module is left as it is.

    Returns:
        The same module, which now runs in PyTorch again.

    Raises:
        TypeError: The model is no `torch.nn.Module`.
        ValueError: It is a copy that `optimize` or `quantize` returned.

    Example:
        >>> model = torch_ext.optimize(torch.nn.Linear(8, 4).eval(), inplace=True)
        >>> plain = torch_ext.restore(model)
    """
    from torch_ext._runtime.in_place import release

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"restore: the model must be a torch.nn.Module, got {type(model).__name__}")
    if "_report_headline" in vars(model):
        raise ValueError("restore: this is a copy that optimize or quantize returned; the model itself is untouched")
    release(model)
    return model
