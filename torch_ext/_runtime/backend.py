"""The `torch.compile` backend: `torch.compile(model, backend="torch_ext")`."""

from collections.abc import Callable
from typing import Any

from torch import fx

from torch_ext import _torch_compat as compat
from torch_ext._frontend.dynamo import trace
from torch_ext._frontend.dynamo_frame import TracedFrame
from torch_ext._frontend.free_sizes import FreeSizes
from torch_ext._fx.errors import FallbackError, Mistraced, NotCapturable, check_fallback
from torch_ext._passes.precision import check_precision
from torch_ext._runtime.compiled import CompiledGraph, OtherKindOfWeight, fall_back
from torch_ext._runtime.gradient import with_gradient


def compile_graph(module: fx.GraphModule, examples: list[Any], options: Any = None) -> Callable[..., Any]:
    others = dict(options or {})
    precision, fallback = others.pop("precision", "float32"), others.pop("fallback", "warn")
    check_precision("torch_ext", precision)
    check_fallback("torch_ext", fallback)
    if others:
        raise ValueError(f"torch_ext: the backend's options are 'precision' and 'fallback', got {sorted(others)}")
    frame = TracedFrame()
    try:
        frame.check_errors_are_not_caught(module.graph)
        traced = trace(module, examples, frame, FreeSizes(frees=False))
        fast = with_gradient(CompiledGraph(traced, lambda: precision, fallback=fallback), traced)
    except NotCapturable as error:
        fall_back(error, fallback)
        if isinstance(error, Mistraced):
            raise compat.SkipFrame(
                str(error)
            ) from None  # the function runs as Python, and those that it calls are compiled
        return module.forward

    def run(*values: Any) -> Any:
        try:
            return fast(*values)
        except OtherKindOfWeight:
            if fallback == "error":
                raise FallbackError("", "the size, strides or dtype of a weight have changed") from None
            return module(*values)

    return run
