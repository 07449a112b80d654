"""Sees every torch function that a model calls during capture, and swaps some for ones that assume less."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ext import _torch_compat as compat
from torch_ext._arguments import int_list
from torch_ext._frontend import symbolic_ranges
from torch_ext._frontend.guards import SizeLog
from torch_ext._frontend.shape_only_ops import RELABEL, SHAPE_ONLY

aten = torch.ops.aten


def _view(input: Tensor, *shape: Any, **named: Any) -> Tensor | None:
    # A reshape takes any layout. It copies where a view would raise, so nothing that worked changes.
    given = [*shape, *named.values()]
    return None if isinstance(given[0], torch.dtype) else input.reshape(*given)


def always_contiguous(input: Tensor, memory_format: Any = torch.contiguous_format) -> Tensor:
    """Python would skip the call for this example, though another may need the copy."""
    return aten.contiguous.default(aten.alias.default(input), memory_format=memory_format)


def _on_alias(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A cast that returns its argument would take that argument's place in the graph, for all later readers."""
    return lambda input, *args, **kwargs: method(aten.alias.default(input), *args, **kwargs)


CASTS = ("to", "type_as", "float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool")
# Each returns None for a call that it does not know.
SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    **SHAPE_ONLY,
    torch.arange: symbolic_ranges.arange,
    torch.linspace: symbolic_ranges.linspace,
    Tensor.view: _view,
    Tensor.view_as: Tensor.reshape_as,
    Tensor.contiguous: always_contiguous,
    **{getattr(Tensor, name): _on_alias(getattr(Tensor, name)) for name in CASTS},
}
# Their results alias nothing, so a relabelled copy can stand for them.
RESIZERS = (F.pad, torch.conv1d, torch.conv2d, F.max_pool1d, F.max_pool2d, F.avg_pool2d)
OURS = ("torch", "torch_ext")  # the packages that are no part of a model
SLICERS = ("__getitem__", "split", "chunk", "tensor_split", "diagonal")
SQUEEZERS = (torch.squeeze, Tensor.squeeze, Tensor.squeeze_)
SIZE_QUERIES = (Tensor.size, Tensor.shape.__get__, Tensor.numel, torch.numel)  # type: ignore[attr-defined]
SHAPE_QUERIES = (*SIZE_QUERIES, Tensor.dim, Tensor.__len__, F.interpolate, Tensor.ndim.__get__)  # type: ignore[attr-defined]


def is_decomposition(name: str) -> bool:
    return name.startswith(("linalg_", "cholesky", "inverse"))


def _depends_on_rank(index: Any) -> bool:
    """PyTorch counts from the end after an ellipsis, and leaves out a slice that takes all of a fixed size."""
    items = index if isinstance(index, tuple) else (index,)
    return any(item is Ellipsis for item in items[:-1]) or any(
        isinstance(item, slice) and item.stop is not None for item in items
    )


class _Size(torch.SymInt):
    """To the model, `isinstance(size, int)` holds, as it does in an eager call. PyTorch needs the truth."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return torch.SymInt if package in (*OURS, "sympy", "copy", "abc") else int


def _as_sizes(result: Any) -> Any:
    if isinstance(result, torch.Size):
        return torch.Size([_as_sizes(size) for size in result])
    return _Size(result.node) if isinstance(result, torch.SymInt) else result


def _len(value: Any) -> Any:
    return value.size(0) if isinstance(value, compat.FakeTensor) and value.dim() else len(value)


@contextlib.contextmanager
def symbolic_len(model: torch.nn.Module) -> Iterator[None]:
    """Python's `len` makes a plain integer of a size. The files that define the model get one that does not."""
    members = (each for module in model.modules() for each in (module.forward, *vars(module).values()))
    functions = (inspect.unwrap(getattr(each, "__func__", each)) for each in members if inspect.isroutine(each))
    spaces = {id(each.__globals__): each.__globals__ for each in functions if inspect.isfunction(each)}.values()
    theirs = [names for names in spaces if "len" not in names and names.get("__name__", "").split(".")[0] not in OURS]
    for names in theirs:
        names["len"] = _len
    try:
        yield
    finally:
        for names in theirs:
            del names["len"]


class Substitution(TorchFunctionMode):
    def __init__(self, log: SizeLog) -> None:
        super().__init__()
        self.log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.log.decompositions += is_decomposition(getattr(func, "__name__", ""))
        if func in SHAPE_QUERIES:
            self.log.note_shape_query()
        elif func in (Tensor.__getitem__, Tensor.__setitem__) and _depends_on_rank(args[1]):
            self.log.note_rank_query()
        elif func in SQUEEZERS:
            values: list[Any] = [*args, *kwargs.values()]
            source, dims = values[0], values[1:]
            chosen = [dim for value in dims for dim in int_list(value)] if dims else range(source.dim())
            self.log.note_squeeze([source.size(dim) for dim in chosen if source.dim()])
        with self.log.inside_operator(slicing=getattr(func, "__name__", "") in SLICERS, squeezing=func in SQUEEZERS):
            is_swapped = func in SUBSTITUTES and not torch.is_autocast_enabled("cpu")
            result = SUBSTITUTES[func](*args, **kwargs) if is_swapped else None
            result = func(*args, **kwargs) if result is None else result
            if isinstance(result, Tensor):
                result = self._with_short_sizes(result) if func in RESIZERS else result
                self.log.check_affordable(result.shape)
            return _as_sizes(result) if func in SIZE_QUERIES else result

    def _with_short_sizes(self, tensor: Tensor) -> Tensor:
        sizes = [(size, self.log.shortened(size)) for size in tensor.shape]
        return tensor if all(old is new for old, new in sizes) else RELABEL(tensor, [new for _, new in sizes])
