"""Copies a model so that the copy behaves as the original does, hooks included."""

import copy
import functools
import types
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# These hooks only recompute a weight from parameters, which capture folds.
WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)


def user_hooks(module: Module) -> list[tuple[dict[int, Any], int]]:
    """Each as its table and its key there."""
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    return [(table, key) for table in tables for key, hook in table.items() if not isinstance(hook, WEIGHT_HOOKS)]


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


def independent_copy(model: Module) -> Module:
    copies: dict[int, Any] = {}
    for module in model.modules():
        copies |= {id(table[key]): table[key] for table, key in user_hooks(module)}
        # weight_norm leaves a computed weight, which deepcopy refuses.
        computed = [value for value in vars(module).values() if isinstance(value, Tensor) and not value.is_leaf]
        copies |= {id(value): value.detach().clone() for value in computed}
    result = copy.deepcopy(model, copies).requires_grad_(False)
    for module in result.modules():
        for table, key in user_hooks(module):
            table[key] = _rebound(table[key], copies)
    return result
