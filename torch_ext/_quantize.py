import itertools
from collections.abc import Callable, Iterable, Mapping, Sized
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torch_ext._torch_compat import pytree


def _length(batches: Any) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _check_options(model: torch.nn.Module, batches: Any, kept: list[str], max_error: Any, calibration: Any) -> None:
    if unknown := set(kept) - {name for name, _ in model.named_modules(remove_duplicate=False) if name}:
        raise ValueError(f"quantize: keep_float names {sorted(unknown)}, which are not in model.named_modules()")
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("quantize: batches must be an iterable of batches; for a single one, pass [batch]")
    if max_error is not None and (isinstance(max_error, bool) or not isinstance(max_error, Real) or not max_error > 0):  # type: ignore[operator]
        raise ValueError(f"quantize: max_error must be a positive number, such as 0.02 for 2%, got {max_error!r}")
    if calibration not in ("auto", "minmax"):
        raise ValueError(f"quantize: calibration must be 'auto' or 'minmax', got {calibration!r}")


def _check_first_call(model: torch.nn.Module, call: Any) -> None:
    """PyTorch's own message for a uint8 image speaks of a bias."""
    from torch_ext._frontend.copying import independent_copy
    from torch_ext._frontend.observe import run_example
    from torch_ext._quantization.batches import USE_A_FUNCTION

    try:
        run_example(independent_copy(model), *call)
    except Exception as error:  # the model's own errors can be of any type
        if any(getattr(leaf, "dtype", None) == torch.uint8 for leaf in pytree.tree_leaves(call)):
            raise ValueError(
                "quantize: the model cannot run a batch that holds uint8. Give it the floats that it takes, "
                f"such as x.float() / 255. ({error})"
            ) from error
        raise ValueError(f"quantize: the first batch does not fit forward ({error}). {USE_A_FUNCTION}") from error


def quantize(
    model: torch.nn.Module,
    batches: Iterable[Any] | Callable[[], Any],
    *,
    keep_float: Iterable[str] = (),
    progress: bool = True,
    inplace: bool = False,
    max_error: float | None = None,
    calibration: str = "auto",
) -> torch.nn.Module:
    """Calibrates a model on your data, and makes it run in int8. The result takes and returns float tensors.

    Args:
        model: A module on the CPU, in eval mode.
        batches: A few dozen real inputs. Each batch is a tensor, a tuple of inputs, an (input, label) pair or a
            mapping of keyword arguments. It may instead be a function of no arguments that calls the model in any way.
        keep_float: The names of submodules that stay in float32, as `named_modules()` gives them.
        progress: Whether to print how far calibration has come.
        inplace: If true, the model itself is quantized. Otherwise you get a copy that can be scripted and exported.
        max_error: Layers move to wider types until each output is within this relative error of the model's on the
            batches. The default is 10%, and 3% for a model with attention.
        calibration: "auto" clips rare values where that lowers the error. "minmax" clips none.

    Returns:
        The model itself if `inplace` is true, and otherwise the copy. `report` lists the precision of each layer.

    Raises:
        TypeError: The model is no `torch.nn.Module`, or `batches` is a single batch.
        ValueError: An option is unknown, there is no batch, or the first one does not fit `forward`.

    Example:
        >>> model = torch.nn.Conv2d(3, 8, 3).eval()
        >>> small = torch_ext.quantize(model, [torch.randn(4, 3, 16, 16) for _ in range(4)], max_error=0.05)
    """
    # torch.export takes a second to import.
    from torch_ext._frontend.copying import independent_copy
    from torch_ext._frontend.process import for_inference, our_turn
    from torch_ext._legacy.state_dicts import with_migration
    from torch_ext._legacy.submodules import accept_old_submodules
    from torch_ext._quantization.batches import as_calls, as_tensors, calls_made_by
    from torch_ext._quantization.recipe import Recipe
    from torch_ext._quantization.trained import with_fixed_quantizers
    from torch_ext._quantization.tuning import Tuner
    from torch_ext._runtime.calibration import CopyingForm, InPlaceForm
    from torch_ext._runtime.copying_form import check_model, copy_with_graphs, materialize
    from torch_ext._runtime.in_place import undone_on_error
    from torch_ext._runtime.weights import forget_packings

    given, model = model, model if inplace else with_fixed_quantizers(model)
    check_model(model, "quantize")
    recipe = Recipe([keep_float] if isinstance(keep_float, str) else list(keep_float))
    _check_options(model, batches, recipe.kept, max_error, calibration)
    function = None if isinstance(batches, Iterable) or not callable(batches) else batches

    with for_inference(), undone_on_error(model):
        if function is None:
            calls = as_calls(model, batches)  # type: ignore[arg-type]
        else:
            calls = iter([((), {})] if inplace else calls_made_by(function, given))
        if (first := next(calls, None)) is None:
            raise ValueError("quantize: batches is empty; calibration needs at least one batch")
        if any(first):
            materialize(model, *first)
            _check_first_call(model, first)
        form: InPlaceForm | CopyingForm
        build = partial(with_migration, rounds=True, kept=recipe.kept)
        if inplace:
            form = InPlaceForm(model, recipe, model if function is None else lambda: as_tensors(function()))
        else:
            with our_turn():  # not for longer: the batches may come from a thread that compiles
                whole = copy_with_graphs(model, *first)
                form = CopyingForm(whole, recipe, first, build)
        tuner = Tuner(form, recipe, progress)
        tuner.calibrate(itertools.chain([first], calls), _length(batches), calibration == "auto", bool(max_error))
        if inplace and function is not None and not form.graphs:
            raise ValueError("quantize: the function ran no layer of the model that could be captured")
        tuner.move_what_uint8_cannot_hold()
        tuner.meet(max_error, form.reference if isinstance(form, InPlaceForm) and function else independent_copy(model))
        result = form.result(tuner.finish())
        forget_packings(value for graph in form.graphs for node in graph.nodes for value in node.kwargs.values())
        return result if inplace else accept_old_submodules(result, whole, Recipe(recipe.kept), build)
