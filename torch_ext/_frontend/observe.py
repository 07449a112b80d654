"""Runs a copy of a model on the example to see how each submodule behaves."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._frontend.copying import independent_copy, user_hooks
from torch_ext._frontend.multiply_adds import of_layer
from torch_ext._frontend.seeding import seeded
from torch_ext._frontend.state import CallTrace, Snapshot
from torch_ext._fx.errors import NotCapturable
from torch_ext._fx.layouts import tensors_anywhere_in
from torch_ext._torch_compat import pytree

REPEATABLE = 1e-5  # of the largest value; threads may add in another order from one eager call to the next


def cloned(structure: Any) -> Any:
    """Containers that PyTorch does not know are copied too, since a model may add its results to one."""

    def clone(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        tensors = tensors_anywhere_in(leaf)
        return copy.deepcopy(leaf, {id(each): clone(each) for each in tensors}) if tensors else leaf

    return pytree.tree_map(clone, structure)


@dataclass
class Observation:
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
    before = Snapshot(probe)

    def recorder(name: str) -> Any:
        def record(_: Module, call_args: tuple[Any, ...], call_kwargs: dict[str, Any]) -> None:
            if name not in seen.calls:
                seen.calls[name] = cloned(call_args), cloned(call_kwargs)

        return record

    def count(name: str, module: Module, args: tuple[Any, ...], result: Any) -> None:
        seen.multiply_adds.setdefault(name, of_layer(module, args, result))

    for name, module in modules.items():
        for table, key in [] if with_hooks else user_hooks(module):
            del table[key]
        if record_calls and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(recorder(name), with_kwargs=True)
            module.register_forward_hook(partial(count, name))
    run_example(probe, *call)
    seen.obstacles |= {name: f"changes '{variable}' in forward" for name, variable in before.changed()}
    return seen


def check_repeatable(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, CallTrace]:
    """The result of the example, and its Python. Raises NotCapturable if a later call could give another result."""
    results = []
    trace = CallTrace(model, lambda: results.append(run_example(model, args, kwargs)))  # it may fill caches
    before = Snapshot(model, trace)
    results.append(run_example(model, args, kwargs))
    if variable := before.first_change() or trace.assigned_global():
        raise NotCapturable(f"it changes '{variable}' in forward")
    if trace.uses_a_generator:
        raise NotCapturable("it seeds a generator, or draws random numbers outside PyTorch")
    if not agree(results[0], results[1], REPEATABLE):
        raise NotCapturable("it gives another result each time that it is called")
    return results[0], trace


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
