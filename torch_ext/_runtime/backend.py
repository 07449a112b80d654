"""The `torch.compile` backend: `torch.compile(model, backend="torch_ext")`."""

from collections.abc import Callable
from typing import Any

from torch import fx

from torch_ext import _torch_compat as compat
from torch_ext._frontend.dynamo import trace
from torch_ext._frontend.dynamo_frame import TracedFrame
from torch_ext._frontend.free_sizes import FreeSizes
from torch_ext._fx.errors import Mistraced, NotCapturable
from torch_ext._passes.precision import check_precision
from torch_ext._runtime.compiled import CompiledGraph, OtherKindOfWeight, warn_of
from torch_ext._runtime.gradient import with_gradient


def compile_graph(module: fx.GraphModule, examples: list[Any], options: Any = None) -> Callable[..., Any]:
    others = dict(options or {})
    precision = others.pop("precision", "float32")
    check_precision("torch_ext", precision)
    if others:
        raise ValueError(f"torch_ext: the backend's only option is 'precision', got {sorted(others)}")
    frame = TracedFrame()
    try:
        frame.check_errors_are_not_caught(module.graph)
        traced = trace(module, examples, frame, FreeSizes(frees=False))
        fast = with_gradient(CompiledGraph(traced, lambda: precision), traced)
    except NotCapturable as error:
        warn_of(error)
        if isinstance(error, Mistraced):
            raise compat.SkipFrame(
                str(error)
            ) from None  # the function runs as Python, and those that it calls are compiled
        return module.forward

    def run(*values: Any) -> Any:
        try:
            return fast(*values)
        except OtherKindOfWeight:
            return module(*values)

    return run
