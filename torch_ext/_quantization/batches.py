"""Turns calibration batches into calls, without the labels that a DataLoader brings along."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_ext._frontend.copying import independent_copy
from torch_ext._frontend.observe import agree, cloned, run_example
from torch_ext._fx.layouts import tensors_anywhere_in
from torch_ext._torch_compat import pytree

Call = tuple[tuple[Any, ...], dict[str, Any]]
LABEL_NAMES = ("label", "labels", "target", "targets")
USE_A_FUNCTION = (
    "If a library prepares the model's inputs, pass a function that calls it, as in "
    "quantize(model, lambda: model.encode(texts), inplace=True)."
)


def _result_or_none(model: nn.Module, call: Call) -> list[Tensor] | None:
    try:
        return tensors_anywhere_in(run_example(independent_copy(model), *call))
    except Exception:  # the model's own errors can be of any type
        return None


def _is_label(model: nn.Module, with_it: Call, without_it: Call, has_its_name: bool) -> bool:
    """It is an input unless the model cannot take it, or it is named a label and only brings about a loss."""
    given = _result_or_none(model, with_it)
    if (given is not None and not has_its_name) or (plain := _result_or_none(model, without_it)) is None:
        return False
    if given is None or (all(each.dim() == 0 for each in given) and any(each.dim() for each in plain)):
        return True
    return all(any(agree(each, wanted, 1e-6) for each in given) for wanted in plain)


def as_calls(model: nn.Module, batches: Iterable[Any]) -> Iterator[Call]:
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    takes_any_count = not positional or any(each.kind == each.VAR_POSITIONAL for each in parameters)
    labels: dict[Any, bool] = {}  # by key or position; the first batch that has one there decides

    def from_mapping(batch: Mapping[str, Any]) -> Call:
        others = {key: value for key, value in batch.items() if key not in LABEL_NAMES}
        for key in batch.keys() - others.keys() - labels.keys():
            labels[key] = _is_label(model, ((), others | {key: batch[key]}), ((), others), True)
        return (), {key: value for key, value in batch.items() if not labels.get(key)}

    def from_sequence(batch: tuple[Any, ...]) -> Call:
        if not takes_any_count and len(batch) > len(positional):
            return batch[: len(positional)], {}
        if len(batch) > 1 and len(batch) not in labels:
            place = positional[len(batch) - 1] if len(batch) <= len(positional) else None
            last, has_its_name = batch[-1], place is not None and place.name in LABEL_NAMES
            is_index = isinstance(last, Tensor) and last.dim() <= 1 and last.dtype in (torch.int32, torch.int64)
            if is_index and place is not None and type(place.default) is bool:
                labels[len(batch)] = True
            else:
                may_be = is_index or has_its_name
                labels[len(batch)] = may_be and _is_label(model, (batch, {}), (batch[:-1], {}), has_its_name)
        return batch[:-1] if labels.get(len(batch)) else batch, {}

    for batch in batches:
        if isinstance(batch, Mapping):
            yield from_mapping(batch)
        elif isinstance(batch, Tensor):
            yield (batch,), {}
        elif isinstance(batch, tuple | list) and batch:
            yield from_sequence(tuple(batch))
        else:
            raise TypeError(
                f"quantize: a batch must be a tensor, a tuple of inputs or a mapping, got {type(batch).__name__}. "
                + USE_A_FUNCTION
            )


def samples_in(call: Call) -> int:
    return next((len(tensor) for tensor in tensors_anywhere_in(call) if tensor.dim()), 1)


def with_samples(call: Call, indices: Tensor) -> Call:
    """The same call on these samples of its batch."""
    count = samples_in(call)
    return pytree.tree_map_only(Tensor, lambda x: x[indices] if x.shape[:1] == (count,) else x, call)


def calls_made_by(function: Callable[[], Any], model: nn.Module) -> list[Call]:
    calls: list[Call] = []
    with model.register_forward_pre_hook(lambda _, *call: calls.append(cloned(call)), with_kwargs=True):
        function()
    if not calls:
        raise ValueError(
            "quantize: the function never called the model itself. For its other methods, pass inplace=True."
        )
    return calls


def as_tensors(result: Any) -> list[Tensor]:
    """What a library returns: tensors, arrays, and all its plain numbers as one more tensor."""
    leaves = pytree.tree_leaves(result)
    arrays = [torch.tensor(each) for each in leaves if not isinstance(each, Tensor) and hasattr(each, "__array__")]
    numbers = [each for each in leaves if type(each) is float]
    found = [*tensors_anywhere_in(result), *arrays, *([torch.tensor(numbers)] if numbers else [])]
    # Text is all that some pipelines give. Any change of it counts as a large error.
    return found or [torch.tensor(list(each.encode())) for each in leaves if isinstance(each, str)]
