"""Copies a model so that the copy behaves as the original does, hooks included."""

import copy
import functools
import queue
import threading
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# These hooks only recompute a weight from parameters, which capture folds.
WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
SYNCHRONIZERS = (threading.Condition, threading.Event, threading.Semaphore, threading.Barrier, queue.Queue)
ACCELERATOR = "_torch_ext"  # the attribute of a module that is optimized in place
SLOT = "_compiled_call_impl"  # what a module calls in place of its hooks and `forward`
CONTAINERS = (list, tuple, set, frozenset)


def user_hooks(module: Module) -> list[tuple[dict[int, Any], int]]:
    """Each as its table and its key there."""
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    return [(table, key) for table in tables for key, hook in table.items() if not isinstance(hook, WEIGHT_HOOKS)]


def is_lazy(module: Module) -> bool:
    return isinstance(module, LazyModuleMixin) and hasattr(module, "_initialize_hook")


def _rebound(value: Any, copies: dict[int, Any], depth: int = 3) -> Any:
    """A hook that reports to the copy wherever it reported to the model, and otherwise to the user's own objects."""
    again = functools.partial(_rebound, copies=copies, depth=depth - 1)
    if depth and isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, again(value.__self__))
    if depth and isinstance(value, functools.partial):
        keywords = {name: again(item) for name, item in value.keywords.items()}
        return functools.partial(again(value.func), *map(again, value.args), **keywords)
    if depth and isinstance(value, types.FunctionType):

        def cell_for(cell: types.CellType) -> types.CellType:
            if cell == types.CellType():  # not yet assigned
                return cell
            contents = again(cell.cell_contents)
            return cell if contents is cell.cell_contents else types.CellType(contents)

        defaults, cells = tuple(map(again, value.__defaults__ or ())), tuple(map(cell_for, value.__closure__ or ()))
        function = types.FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
        function.__kwdefaults__ = {name: again(item) for name, item in (value.__kwdefaults__ or {}).items()}
        return function if cells or defaults or value.__kwdefaults__ else value
    return copies.get(id(value), value)


def _uncopyable(value: Any, seen: dict[int, Any], depth: int = 4) -> Iterator[Any]:
    """Such as locks, open files and Python modules, in a module's attributes and their containers."""
    if id(value) in seen or isinstance(value, Tensor | Module | type | types.FunctionType | str | int | float):
        return
    seen[id(value)] = value
    try:
        parts = value.__reduce_ex__(4)
    except (TypeError, RuntimeError):
        yield value
        return
    if isinstance(value, SYNCHRONIZERS):  # a copy around a shared lock would be neither one thing nor the other
        yield value
    elif depth and isinstance(parts, tuple):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, CONTAINERS) else parts[2:3]
        for item in items:
            yield from _uncopyable(item, seen, depth - 1)


def is_copyable(value: Any) -> bool:
    return next(_uncopyable(value, {}), None) is None


def independent_copy(model: Module) -> Module:
    """What cannot be copied is shared. The copy of a model that is optimized in place is a plain one."""
    accelerators = [vars(module)[ACCELERATOR] for module in model.modules() if ACCELERATOR in vars(module)]
    seen: dict[int, Any] = dict.fromkeys(map(id, accelerators))
    shared = [
        found for module in model.modules() for value in vars(module).values() for found in _uncopyable(value, seen)
    ]
    copies: dict[int, Any] = dict.fromkeys(map(id, accelerators)) | {id(value): value for value in shared}
    for module in model.modules():
        copies |= {id(table[key]): table[key] for table, key in user_hooks(module)}
        # weight_norm leaves a computed weight, which deepcopy refuses.
        computed = [value for value in vars(module).values() if isinstance(value, Tensor) and not value.is_leaf]
        copies |= {id(value): value.detach().clone() for value in computed}
    result = copy.deepcopy(model, copies).requires_grad_(False)
    for module in result.modules():
        vars(module).pop(ACCELERATOR, None)
        for table, key in user_hooks(module):
            table[key] = _rebound(table[key], copies)
    return result
