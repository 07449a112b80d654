"""Runs a copy of a model on the example to see how each submodule behaves."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from torch_ext._capture.copying import WEIGHT_HOOKS, independent_copy, user_hooks
from torch_ext._capture.process import seeded
from torch_ext._capture.work import layer_multiply_adds


def cloned(structure: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), structure)


def _fingerprint(value: Any, depth: int = 3) -> Any:
    if isinstance(value, Tensor):
        address = value.data_ptr() if value.layout == torch.strided else None
        return id(value), address, 0 if value.is_inference() else value._version
    if isinstance(value, bool | int | float | str):
        return repr(value)
    if depth == 0 or isinstance(value, Module) or callable(value):
        return id(value)
    if isinstance(value, dict) or hasattr(value, "__dict__"):
        return [
            (key, _fingerprint(item, depth - 1))
            for key, item in (value if isinstance(value, dict) else vars(value)).items()
        ]
    if hasattr(value, "__len__") and hasattr(value, "__iter__") and not hasattr(value, "shape"):
        return [_fingerprint(item, depth - 1) for item in value]
    return id(value)


def _state(module: Module) -> dict[str, Any]:
    hooks = [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WEIGHT_HOOKS)]
    recomputed = {getattr(hook, "name", None) or hook._tensor_name for hook in hooks}  # type: ignore[union-attr]
    ignored = {*vars(Module()), "_flat_weights", "_flat_weight_refs", *recomputed}
    values = {**vars(module), **module._buffers, **module._parameters}
    # The value is held too, so that no new object can take its id.
    return {name: (_fingerprint(value), value) for name, value in values.items() if name not in ignored}


@dataclass
class Observation:
    result: Any = None
    calls: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=dict)  # each module's first
    obstacles: dict[str, str] = field(default_factory=dict)  # why a module's behaviour cannot be in a graph
    multiply_adds: dict[str, int] = field(default_factory=dict)  # of each layer, with its first call


def run_example(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with seeded():
        return model(*cloned(args), **cloned(kwargs))


def observe(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any], record_calls: bool) -> Observation:
    """Runs a throwaway copy. The user's hooks would record the run, so they fire only if the model needs them."""
    try:
        return _observe(model, (args, kwargs), record_calls, with_hooks=False)
    except Exception:
        if not any(map(user_hooks, model.modules())):
            raise
        return _observe(model, (args, kwargs), record_calls, with_hooks=True)


def _observe(model: Module, call: Any, record_calls: bool, with_hooks: bool) -> Observation:
    seen, probe = Observation(), independent_copy(model)
    modules = dict(probe.named_modules())
    seen.obstacles = {name: "has hooks" for name, module in modules.items() if user_hooks(module)}
    seen.obstacles |= {
        name: "is TorchScript" for name, module in modules.items() if isinstance(module, torch.jit.ScriptModule)
    }
    before = {name: _state(module) for name, module in modules.items()}

    def recorder(name: str) -> Any:
        def record(_: Module, call_args: tuple[Any, ...], call_kwargs: dict[str, Any]) -> None:
            if name not in seen.calls:
                seen.calls[name] = cloned(call_args), cloned(call_kwargs)

        return record

    def count(name: str, module: Module, args: tuple[Any, ...], result: Any) -> None:
        seen.multiply_adds.setdefault(name, layer_multiply_adds(module, args, result))

    for name, module in modules.items():
        for table, key in [] if with_hooks else user_hooks(module):
            del table[key]
        if record_calls and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(recorder(name), with_kwargs=True)
            module.register_forward_hook(partial(count, name))
    seen.result = run_example(probe, *call)
    for name, module in modules.items():
        after = _state(module)
        changed = [
            key for key in {**before[name], **after} if before[name].get(key, [None])[0] != after.get(key, [None])[0]
        ]
        if changed and not isinstance(module, torch.jit.ScriptModule):
            seen.obstacles[name] = f"changes '{changed[0]}' in forward"
    return seen


def agree(actual: Any, expected: Any, share: float = 1e-2) -> bool:
    """Equal but for rounding. That may flip a near tie, so a few integers may differ."""
    (actuals, spec), (expecteds, expected_spec) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    return spec == expected_spec and all(
        _agree(a, e, share) for a, e in zip(actuals, expecteds, strict=True) if isinstance(e, Tensor)
    )


def _agree(actual: Any, expected: Tensor, share: float) -> bool:
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    actual, expected = actual.to_dense(), expected.to_dense()
    if not expected.is_floating_point() and not expected.is_complex():
        return int((actual != expected).sum()) <= expected.numel() // 100
    finite = expected[expected.isfinite()]
    share = share if expected.element_size() >= 4 else max(10 * share, 1e-2)
    tolerance = share * float(finite.abs().max()) if finite.numel() else 0
    return torch.allclose(actual, expected, rtol=0, atol=tolerance + 1e-12, equal_nan=True)
