"""Finds the attributes in which a model keeps what it has computed for the latest input size, or from its weights.

Detectors do the first, and LeViT the second. Such a model gives the same results if it forgets them after each call. It
then has no state, and can be one graph.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._frontend.copying import independent_copy
from torch_ext._frontend.input_flow import following
from torch_ext._frontend.observe import REPEATABLE, agree, run_example
from torch_ext._frontend.state import Snapshot
from torch_ext._torch_compat import pytree

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Forget:
    """A forward hook. It holds an empty value for each module's path and attribute."""

    blanks: dict[tuple[str, str], Any]

    def __call__(self, model: Module, *_: Any) -> None:
        for (path, name), blank in self.blanks.items():
            setattr(model.get_submodule(path), name, pytree.tree_map(lambda leaf: leaf, blank))

    def state_of(self, model: Module) -> list[Any]:
        return pytree.tree_leaves([getattr(model.get_submodule(path), name) for path, name in self.blanks])


def _blank(value: Any) -> Any:
    holds_tensors = any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(value))
    return (
        pytree.tree_map(lambda x: x.new_empty(0) if isinstance(x, Tensor) else None, value) if holds_tensors else None
    )


def _larger_calls(model: Module, call: Call) -> Iterator[Call]:
    for dims in (slice(0, 1), slice(-2, None), slice(-1, None)):

        def doubled(x: Tensor) -> Tensor:
            return x.repeat([1 + (dim in range(x.dim())[dims]) for dim in range(x.dim())])  # noqa: B023

        larger = pytree.tree_map_only(Tensor, doubled, call)
        with contextlib.suppress(Exception):  # the model's own errors can be of any type
            run_example(independent_copy(model), *larger)
            yield larger


def _with_other_values(x: Tensor) -> Tensor:
    """Floats keep neither their order nor their distribution, on which a model could have based what it keeps."""
    if not x.is_floating_point():
        return ((x + 1) % (int(x.max()) + 1 or 2)).to(x.dtype)
    factors = torch.linspace(0.25, 0.75, x.numel(), dtype=x.dtype).view(x.shape)
    return torch.empty_like(x).copy_(x.flip(list(range(x.dim()))) * factors + 0.25)


def _same(a: list[Any], b: list[Any]) -> bool:
    return all(torch.equal(x, y) if isinstance(x, Tensor) else x == y for x, y in zip(a, b, strict=True))


def _keeps_input_values(model: Module, forget: _Forget, call: Call) -> bool:
    """Trials could miss that, as where the model keeps only an order or a comparison."""
    forget(probe := independent_copy(model))
    at_reads: list[list[Any]] = []
    with following(call, lambda: at_reads.append(forget.state_of(probe))) as flow:
        run_example(probe, *call)
    state = forget.state_of(probe)
    return flow.reaches(state) or any([*map(id, earlier)] != [*map(id, state)] for earlier in at_reads)


def _forgetter(model: Module, call: Call) -> _Forget | None:
    others, keeping = list(_larger_calls(model, call)), independent_copy(model)
    before = Snapshot(keeping)
    run_example(keeping, *call)
    filled, changed = set(before.changed()), set[Any]()
    for other in others:
        before = Snapshot(keeping)
        run_example(keeping, *other)
        changed |= set(before.changed())
    # What only the first call fills must have been empty before.
    blanks = {(path, name): getattr(model.get_submodule(path), name) for path, name in filled - changed}
    if not (filled or changed) or not all(isinstance(x, bool | None) for x in pytree.tree_leaves([*blanks.values()])):
        return None
    blanks |= {(path, name): _blank(getattr(keeping.get_submodule(path), name)) for path, name in changed}
    forget = _Forget(blanks)
    if _keeps_input_values(model, forget, call):
        return None
    keeping, forgetting = independent_copy(model), independent_copy(model)
    varied = pytree.tree_map_only(Tensor, _with_other_values, call)
    # What it keeps must depend on the latest size alone: not on values, nor on the calls before.
    for each in (call, varied, *(x for other in others for x in (other, varied, call))):
        forget(forgetting)
        results = [run_example(one, *each) for one in (keeping, forgetting)]
        if not agree(*results, share=REPEATABLE) or not _same(forget.state_of(keeping), forget.state_of(forgetting)):  # type: ignore[misc]
            return None
    return forget


def without_size_caches(model: Module, call: Call) -> Module | None:
    """A copy that forgets them. None unless the model has some, and trials show that it does not need them."""
    try:
        forget = _forgetter(model, call)
    except Exception:  # it cannot start from empty values
        return None
    if forget is None:
        return None
    forget(result := independent_copy(model))
    result.register_forward_hook(forget, always_call=True)
    return result
