"""What the result of `optimize` does beside running its graph, where that graph is the whole model."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torch_ext._frontend.interface import PLAIN, ArgumentMismatch, Interface
from torch_ext._runtime.original import Original
from torch_ext._torch_compat import pytree

OTHER_SIZE = "a size that the first graph cannot take, and that was captured anew"
RAISED = "an operator raised, and the model has a handler"


class Replaceable(torch.nn.Module):
    """A loader of old files may know another module that a `state_dict` was made for. This one then becomes that."""

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        replacement = vars(self).get("_replacement")
        if replacement is None or (other := replacement(self, state, prefix)) is None:
            return self._load_own_state(state, prefix, *args, **kwargs)
        object.__setattr__(self, "__dict__", vars(other))
        vars(object)["__class__"].__set__(self, type(other))  # a subclass may hide that attribute
        return self._load_from_state_dict(state, prefix, *args, **kwargs)

    def _load_own_state(self, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *args, **kwargs)


class WholeModel(Replaceable):
    """The graphs of submodules lack these attributes."""

    __jit_ignored_attributes__ = (
        "_interface",
        "_original",
        "_lost",
        "_idle_arguments",
        "_fallbacks",
        "_migration",
        "_definition",
        "_replacement",
        "_memo",
        "_refuses_fallbacks",
    )
    _interface: Interface
    _original: Original | None = None
    _lost = frozenset[str]()  # the model's methods and submodules

    def __getattr__(self, name: str) -> Any:
        if name in self._lost:
            raise AttributeError(
                f"torch_ext: the copy that optimize or quantize returns has only forward, and no '{name}'. "
                "To keep the model's methods and submodules, use torch_ext.optimize(model, inplace=True)."
            )
        return super().__getattr__(name)

    def _tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """Of a call. Its other arguments must be the example's, or be shown to change nothing."""
        interface = self._interface
        try:
            return interface.tensors(args, kwargs)
        except ArgumentMismatch:
            others, tensors = interface.split(args, kwargs)
            if tensors is None or not all(isinstance(leaf, PLAIN) for leaf in pytree.tree_leaves(others)):
                raise
            idle = vars(self).setdefault("_idle_arguments", set())
            if repr(others) not in idle:
                calls = (lambda model: model(*args, **kwargs), lambda model: interface.call(model, tensors))
                if self._original is None or not self._original.runs_alike(*calls):
                    raise
                idle.add(repr(others))
            return tensors

    def _at_any_size(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original = self._original
        if original is None or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return call(*args, **kwargs)
        if original.changed_variable:
            if not original.stands_for(list(self.buffers())):
                raise RuntimeError(
                    f"torch_ext: a call has changed the model's '{original.changed_variable}', which new weights "
                    "cannot be combined with. Optimize the model again, or with inplace=True."
                )
            return self._by_original(
                f"an earlier call has changed the model's '{original.changed_variable}'", args, kwargs
            )
        try:
            return call(*args, **kwargs)
        except NotImplementedError as refusal:
            is_size = self._interface.differs_in_size_alone(self._tensors(args, kwargs))
            if not is_size or not original.stands_for(list(self.buffers())):
                raise
            try:
                return self._by_original(OTHER_SIZE, args, kwargs)
            except Exception as error:  # the model's own errors can be of any type
                raise refusal from error
        except (RuntimeError, IndexError):
            if not self._interface.catches_errors or not original.stands_for(list(self.buffers())):
                raise
        return self._by_original(RAISED, args, kwargs)

    def _by_original(self, cause: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._original is not None
        result = self._original(args, kwargs)
        vars(self).setdefault("_fallbacks", Counter())[cause] += 1
        return result
