"""The `torch.compile` backend: `torch.compile(model, backend="torch_ext")`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from torch_ext._capture.dynamo import trace
from torch_ext._capture.errors import NotCapturable
from torch_ext._passes.precision import check_precision
from torch_ext._runtime.compiled import CompiledGraph, warn_of, without_gradient


def compile_graph(module: fx.GraphModule, examples: list[Any], options: Any = None) -> Callable[..., Any]:
    others = dict(options or {})
    precision = others.pop("precision", "float32")
    check_precision("torch_ext", precision)
    if others:
        raise ValueError(f"torch_ext: the backend's only option is 'precision', got {sorted(others)}")
    try:
        return CompiledGraph(module, trace(module, examples), precision)
    except NotCapturable as error:
        warn_of(error)
        return partial(without_gradient, module)
