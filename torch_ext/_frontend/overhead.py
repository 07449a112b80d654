"""Spares a trace the work that changes nothing in its result."""

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import fx

from torch_ext import _torch_compat as compat
from torch_ext._frontend.process import replaced_here

STACK_WORDS = 1 << 17  # a megabyte, which holds thousands of frames
Result = TypeVar("Result")


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A trace makes millions of objects that all live to its end, and Python would scan them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def in_one_stack_chunk(run: Callable[[], Result]) -> Result:
    """Python keeps frames in chunks of 16 KB, and maps and unmaps one each time that a call crosses a chunk's end.

    A tracer recurses deeply, and so does that all the time. This frame is just too large for STACK_WORDS, so it gets
    a chunk of twice that size, whose rest serves all the calls below it.
    """
    return run()


in_one_stack_chunk.__code__ = in_one_stack_chunk.__code__.replace(co_stacksize=STACK_WORDS)


def _without_source_lines(stack: traceback.StackSummary, **_: Any) -> list[str]:
    return [f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n' for frame in stack]


def _unless_it_is_traced(recompile: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo wraps its graph in a module just to hand it to one pass."""

    def run(module: fx.GraphModule) -> Any:
        is_traced = (frame := compat.traced_frame()) is not None and module.graph is frame.output.graph
        return None if is_traced and not isinstance(module, compat.LazyGraphModule) else recompile(module)

    return run


@contextlib.contextmanager
def without_diagnostics() -> Iterator[None]:
    """Dynamo formats a stack for each node, and prepares logs and source code that nobody reads. Use it in our turn."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced_here(traceback.StackSummary, "format", _without_source_lines))
        stack.enter_context(replaced_here(compat.TranslatorBase, "get_line_of_code_header", lambda *a, **k: ""))
        stack.enter_context(replaced_here(compat.lazy_graphs, compat.GRAPH_CLASS, lambda: compat.LazyGraphModule))
        stack.enter_context(replaced_here(fx.GraphModule, "recompile", _unless_it_is_traced(fx.GraphModule.recompile)))
        for module in (compat.logging, compat.meta_utils, compat.symbolic_shapes):
            stack.enter_context(replaced_here(module, "trace_structured", lambda *a, **k: None))
        # Each instruction reads this setting, and a plain attribute is found a hundred times as fast.
        vars(compat.dynamo_config)["verbose"] = compat.dynamo_config.verbose
        stack.callback(vars(compat.dynamo_config).pop, "verbose")
        yield
