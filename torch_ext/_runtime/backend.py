"""The `torch.compile` backend: `torch.compile(model, backend="torch_ext")`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from torch_ext._capture.dynamo import trace
from torch_ext._capture.errors import NotCapturable
from torch_ext._runtime.compiled import CompiledGraph, warn_of, without_gradient


def compile_graph(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    try:
        return CompiledGraph(module, trace(module, examples))
    except NotCapturable as error:
        warn_of(error)
        return partial(without_gradient, module)
