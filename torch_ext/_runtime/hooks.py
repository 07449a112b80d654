"""Forward hooks on a model that is optimized in place. A module's own run in Python, around its graph."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

from torch_ext._frontend.copying import user_hooks


def below(root: nn.Module) -> list[tuple[str, Any]]:
    """Those of its submodules, each as a path and as what stays the same if an equal hook replaces it."""
    return [
        (name, getattr(table[key], "__code__", type(table[key])))
        for name, module in root.named_modules()
        if name and (module._forward_hooks or module._forward_pre_hooks)
        for table, key in user_hooks(module)
    ]


def can_run_apart(module: nn.Module) -> bool:
    return bool(user_hooks(module)) and not (module._backward_hooks or module._backward_pre_hooks)


def around(forward: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """PyTorch's own call of the module, with another function in the place of its `forward`."""

    def with_module(hook: Any, _: Any, *args: Any) -> Any:
        return hook(module, *args)

    tables = {name: table for name, table in vars(module).items() if "_hooks" in name}
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        tables[name] = {key: partial(with_module, hook) for key, hook in tables[name].items()}
    return partial(nn.Module._call_impl, SimpleNamespace(**tables, forward=forward))  # type: ignore[arg-type]
