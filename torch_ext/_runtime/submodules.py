"""Optimized submodules, inside a model that stays in Python. Pickles name the class and `_scriptable_copy`."""

import copy
import functools
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from torch_ext._frontend.interface import PLAIN, ArgumentMismatch
from torch_ext._frontend.own_hooks import has_other_hooks
from torch_ext._frontend.state import Snapshot
from torch_ext._fx.errors import FallbackError, first_line
from torch_ext._fx.layouts import in_order, orders_if_separate, orders_of
from torch_ext._runtime.optimized import StructuredModule
from torch_ext._runtime.whole import RAISED, Replaceable
from torch_ext._torch_compat import pytree

MOST_CAUSES = 4  # that a submodule remembers, since each names a size


class OptimizedSubmodule(Replaceable):
    """Replaces a submodule of a model that cannot be captured whole.

    The model around it is still Python, and may read the submodule's attributes or call it in ways that the
    example did not show. The original is kept to serve those.
    """

    def __init__(self, optimized: StructuredModule, original: torch.nn.Module, trace: Any = None) -> None:
        super().__init__()
        self.optimized, self.original, self.training = optimized, original, False
        vars(self)["_trace"] = trace

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if variable := vars(self).get("_changed_variable"):
            self._note_fallback(f"its '{variable}' has changed since it was captured")
            return self.original(*args, **kwargs)
        if self._has_gained_hooks():
            self._note_fallback("a module in it has hooks")
            return self.original(*args, **kwargs)
        try:
            if not self.training:
                return self._in_layouts_of_original(args, kwargs)
        except (ArgumentMismatch, NotImplementedError) as error:  # the second is how a graph's checks refuse an input
            self._note_fallback(first_line(error).removeprefix("torch_ext: ").partition(". ")[0])
        except (RuntimeError, IndexError):
            if not self.optimized._interface.catches_errors:
                raise
            self._note_fallback(RAISED)
        before = Snapshot(self.original, vars(self).get("_trace"))
        try:
            return self.original(*args, **kwargs)
        finally:
            vars(self)["_changed_variable"] = before.first_change()

    def _has_gained_hooks(self) -> bool:
        """The graph would not fire them. They are judged again only when their handles' ids change."""
        own = vars(self)
        modules = own.get("_inside") or own.setdefault("_inside", list(self.original.modules()))
        hooked = [each for each in modules if each._forward_hooks or each._forward_pre_hooks]
        handles = [key for each in hooked for key in (*each._forward_pre_hooks, *each._forward_hooks)]
        if handles and own.get("_judged_hooks", [None])[0] != handles:
            own["_judged_hooks"] = handles, has_other_hooks(self.original)
        return bool(handles) and own["_judged_hooks"][1]

    def _note_fallback(self, cause: str) -> None:
        if vars(self).get("_refuses_fallbacks"):
            raise FallbackError(f"a {type(self.original).__name__}", cause)
        causes = vars(self).setdefault("_fallbacks", Counter())
        causes[cause if cause in causes or len(causes) < MOST_CAUSES else "for other such reasons"] += 1

    def __setattr__(self, name: str, value: Any) -> None:
        """The Python around it may set what the graph holds as a constant."""
        if name in ("optimized", "original", "training") or name.startswith("__") or name in vars(self):
            return super().__setattr__(name, value)
        old = getattr(self.original, name, self)
        if old is not value and not (type(old) is type(value) and isinstance(old, PLAIN) and old == value):
            setattr(self.original, name, value)
            vars(self)["_changed_variable"] = name

    def _in_layouts_of_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The Python around it may view its outputs, so they must lie as the original's would.

        For inputs that lie otherwise than the example's, one call of the original shows how.
        """
        interface = self.optimized._interface
        inputs = interface.tensors(args, kwargs)
        if torch.compiler.is_compiling() or (layout := orders_of(inputs)) == getattr(interface, "orders", layout):
            return self.optimized(*args, **kwargs)
        known = vars(self).setdefault("_output_orders", {})
        if known.get(layout) is None:
            result = self.original(*args, **kwargs)
            known[layout] = orders_if_separate(pytree.tree_leaves(result), inputs)
            return result
        leaves, structure = pytree.tree_flatten(self.optimized(*args, **kwargs))
        return pytree.tree_unflatten(list(map(in_order, leaves, known[layout])), structure)

    def __getattr__(self, name: str) -> Any:
        if name in ("optimized", "original") or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self.original, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that the model's own `isinstance` tests go the way that they did. Export derives a class from it."""
        is_export = sys._getframe(1).f_globals.get("__name__") == "torch.fx.experimental.proxy_tensor"
        return type(self) if is_export else type(self.original)

    def __reduce__(self) -> Any:
        return OptimizedSubmodule, (self.optimized, self.original), self.__dict__

    def __bool__(self) -> bool:
        return bool(self.original)

    def __len__(self) -> int:
        return len(self.original)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.original)  # type: ignore[call-overload]

    def __getitem__(self, key: Any) -> Any:
        return self.original[key]  # type: ignore[index]

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self.optimized.graph if self.optimized._interface.is_plain else self.original


def _scriptable_copy(module: torch.nn.Module) -> torch.nn.Module:
    result = copy.copy(module)
    vars(result)["_modules"] = dict(module._modules)
    del vars(result)["__prepare_scriptable__"]
    return result


def keep_submodules_from_torchscript(module: torch.nn.Module) -> bool:
    """`torch.jit.script` swaps each submodule for its graph, for good, so it gets copies of the modules above.

    True if there is such a submodule in this one.
    """
    if type(module) is OptimizedSubmodule:
        return True
    holds_some = any([keep_submodules_from_torchscript(child) for child in module.children()])  # noqa: C419
    if holds_some and not hasattr(module, "__prepare_scriptable__"):
        vars(module)["__prepare_scriptable__"] = functools.partial(_scriptable_copy, module)
    return holds_some
