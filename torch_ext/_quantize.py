import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor

_LABEL_KEYS = ("label", "labels", "target", "targets")


def _as_call(model: torch.nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch as arguments, without the labels that a DataLoader brings along."""
    parameters = inspect.signature(model.forward).parameters
    positional = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = [p.name for p in positional if p.default is p.empty]
    if isinstance(batch, Mapping):
        return (), {key: value for key, value in batch.items() if key not in _LABEL_KEYS or key in required}
    if isinstance(batch, Tensor):
        return (batch,), {}
    if not isinstance(batch, tuple | list) or not batch:
        raise TypeError(
            f"quantize: a batch must be a tensor, a tuple of inputs or a mapping, got {type(batch).__name__}"
        )
    inputs = tuple(batch)
    if positional and not any(p.kind == p.VAR_POSITIONAL for p in parameters.values()):
        inputs = inputs[: len(positional)]
    if len(inputs) == len(batch) > max(len(required), 1):
        last = inputs[-1]
        is_class_index = isinstance(last, Tensor) and last.dim() <= 1 and last.dtype in (torch.int32, torch.int64)
        if is_class_index or (
            positional[len(inputs) - 1 : len(inputs)] and positional[len(inputs) - 1].name in _LABEL_KEYS
        ):
            inputs = inputs[:-1]
    return inputs, {}


def _with_progress(batches: Iterable[Any]) -> Iterator[Any]:
    try:
        total = f" of {len(batches)}" if isinstance(batches, Sized) else ""
    except TypeError:  # a DataLoader over a stream
        total = ""
    for count, batch in enumerate(batches, 1):
        print(f"\rtorch_ext: calibrating on batch {count}{total}", end="", file=sys.stderr, flush=True)
        yield batch
    print(file=sys.stderr)


def quantize(
    model: torch.nn.Module, batches: Iterable[Any], *, keep_float: Iterable[str] = (), progress: bool = True
) -> torch.nn.Module:
    """Like `optimize`, in exact int8. The result takes and returns float tensors.

    Each of `batches` is a tensor, a tuple of inputs, an (input, label) pair or a mapping of keyword arguments.
    `keep_float` names submodules that stay in float32. The result's `report` gives each layer's error, to choose them.
    """
    # torch.export takes a second to import.
    from torch_ext._capture.partition import check_model, partition
    from torch_ext._capture.process import for_inference, our_turn
    from torch_ext._int8.calibrate import Calibrator
    from torch_ext._int8.rewrite import Int8Plan, Int8Rewriter
    from torch_ext._passes.report import layer_name

    check_model(model, "quantize")
    kept = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    if unknown := set(kept) - {name for name, _ in model.named_modules(remove_duplicate=False) if name}:
        raise ValueError(f"quantize: keep_float names {sorted(unknown)}, which are not in model.named_modules()")
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("quantize: batches must be an iterable of batches; for a single one, pass [batch]")
    calls = (_as_call(model, batch) for batch in (_with_progress(batches) if progress else batches))

    with for_inference():
        first = next(calls, None)
        if first is None:
            raise ValueError("quantize: batches is empty; calibration needs at least one batch")
        with our_turn():  # not for longer: the batches may come from a thread that compiles
            whole = partition(model, *first)

        def plan_of(name: str) -> Int8Plan:
            return Int8Plan(
                whole.parts[name].graph,
                lambda node: any(f"{layer_name(name, node)}.".startswith(f"{path}.") for path in kept),
            )

        plans = {name: plan_of(name) for name in whole.parts}
        calibrators = {name: Calibrator(part, plans[name].watched()) for name, part in whole.parts.items()}
        observed = whole.assemble(lambda name, _: calibrators[name], plain=False)
        for index, (args, kwargs) in enumerate(itertools.chain([first], calls)):
            for tensor in torch.utils._pytree.tree_leaves((args, kwargs)):
                if isinstance(tensor, Tensor) and tensor.isnan().any():
                    raise ValueError(f"quantize: calibration batch {index} holds a NaN")
            observed(*args, **kwargs)
        for name, part in whole.parts.items():
            part.graph = Int8Rewriter(plans[name], calibrators[name]).run()
        return whole.assemble()
