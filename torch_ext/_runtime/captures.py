"""The graphs that Dynamo has made of one module that is optimized in place."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from torch_ext import _torch_compat as compat
from torch_ext._frontend.dynamo import arithmetic_bounded, described, recurrences_kept_whole, trace
from torch_ext._frontend.dynamo_frame import TracedFrame
from torch_ext._frontend.process import generators_not_rewound, quietly
from torch_ext._fx.errors import TooMuchArithmetic
from torch_ext._runtime import report
from torch_ext._runtime.compile_statistics import CompileStatistics, GraphRecord
from torch_ext._runtime.compiled import CompiledGraph, OtherKindOfWeight
from torch_ext._runtime.gradient import why_not_repeatable, with_gradient

DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "allow_rnn": True,
    "capture_scalar_outputs": True,
    "invalidate_compile_context_weakrefs": True,  # they would stop `swap_tensors`
    "record_runtime_overhead": False,
    "specialize_float": True,
    "suppress_errors": False,
    "recompile_limit": 64,  # we stop earlier
}
MISSED = object()
_serials = itertools.count()


class GraphRaised(Exception):
    """An operator raised before the graph had had any effect. The model's Python may have a handler for that."""


def _entry(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Its real code runs only where no graph of Dynamo's fits the call. Any `__call__` of the module's has run."""
    return module._call_impl(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else MISSED


def _fresh_entry() -> Any:
    """Dynamo keeps graphs with the code and its globals, and what it has learnt of sizes under the code's name."""
    code = _entry.__code__.replace(co_name=f"entry_{next(_serials)}")
    return types.FunctionType(code, dict(globals()))


class Captures:
    """Dynamo holds on to its backends for good, so `close` must let go of everything."""

    def __init__(self, name: str, statistics: CompileStatistics) -> None:
        self.count = 0
        self._name, self._statistics = name, statistics
        self._entries = [_fresh_entry()]  # the last one is in use
        self._graphs: list[CompiledGraph] = []
        self._dynamic: bool | None = None  # None frees the sizes that have been seen to vary

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """MISSED if no graph fits the call."""
        before = compat.set_eval_frame(False)  # runs a graph whose guards hold, and makes none
        try:
            return self._entries[-1](module, args, kwargs)
        except OtherKindOfWeight:  # before the graph has had any effect
            self.release()
            self._entries.append(_fresh_entry())
            return MISSED
        finally:
            compat.set_eval_frame(before)

    def capture_and_run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call it in our turn."""
        # A gradient depends on `requires_grad`, which Dynamo would not check while a module keeps its parameters.
        settings = DYNAMO_SETTINGS | {"skip_tensor_guards_with_matching_dict_tags": not torch.is_grad_enabled()}
        config, entry = compat.dynamo_config, self._entries[-1]
        self.count += 1
        with (
            quietly(),
            generators_not_rewound(),
            recurrences_kept_whole(),
            config.patch({name: value for name, value in settings.items() if hasattr(config, name)}),
            compat.error_on_graph_break(True),
        ):
            try:
                with arithmetic_bounded():
                    return torch.compile(entry, backend=self._compile, dynamic=self._dynamic)(module, args, kwargs)
            except TooMuchArithmetic:
                self._dynamic = False
                return torch.compile(entry, backend=self._compile, dynamic=False)(module, args, kwargs)

    def _compile(self, graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        frame = TracedFrame()
        traced = trace(graph, examples, frame, self._name, arguments=("args", "kwargs"))
        is_repeatable = not (frame.draws_in_python or why_not_repeatable(traced.graph))
        if not is_repeatable:
            frame.check_errors_are_not_caught(graph.graph)
        compiled = CompiledGraph(graph, traced, self._statistics.precision_now)
        fast = with_gradient(compiled, graph, traced)
        finished, rounds = compiled.build(examples)[1], self._statistics.precision != "float32"
        record = GraphRecord(report.describe(self._name, finished, described(graph), rounds), report.work_of(finished))
        self._graphs.append(compiled)
        self._statistics.add_graph(record, compiled)

        implied = ["_hooks_with_kwargs"]
        if not torch.is_grad_enabled():
            implied += ["_backward_hooks", "_backward_pre_hooks"]
            # Each call takes the weights' fingerprint anyway, and at a third of the cost.
            placeholders = graph.graph.find_nodes(op="placeholder")
            fixed = set(traced.weights) - set(traced.buffers)
            frame.guard_types_alone({placeholders[index].meta["grapharg"].source for index in fixed})
        frame.drop_guards(lambda guard: guard.name.endswith(tuple(implied)))
        frame.drop_guards_of_unread_tables()

        def run(*values: Any) -> Any:
            record.calls += 1
            try:
                return fast(*values)
            except (RuntimeError, IndexError) as error:
                if is_repeatable and not isinstance(error, torch.OutOfMemoryError):
                    raise GraphRaised from error
                raise

        return run

    def release(self) -> None:
        """Frees the folded and packed weights. Other threads may still be running a graph."""
        for graph in self._graphs:
            graph.release()

    def close(self) -> None:
        self.release()
        for entry in self._entries:
            compat.reset_code(entry.__code__)
            entry.__globals__.clear()
        vars(self).clear()
