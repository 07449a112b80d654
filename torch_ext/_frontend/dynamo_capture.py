"""Has Dynamo trace one call of a module as one graph, and takes its bytecode and its guards without running them."""

import builtins
import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import fx, nn

from torch_ext import _torch_compat as compat
from torch_ext._frontend.copying import user_hooks
from torch_ext._frontend.dynamo import Traced, trace, tracing_with
from torch_ext._frontend.dynamo_frame import TracedFrame
from torch_ext._frontend.free_sizes import FreeSizes
from torch_ext._frontend.guard_steps import Step, steps_of
from torch_ext._frontend.overhead import in_one_stack_chunk, without_diagnostics
from torch_ext._frontend.process import generators_not_rewound, quietly, replaced_here
from torch_ext._fx import nodes
from torch_ext._fx.errors import Mistraced, NotCapturable

DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "allow_rnn": True,
    "capture_scalar_outputs": True,
    "invalidate_compile_context_weakrefs": True,  # they would stop `swap_tensors`
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
    "side_effect_replay_policy": "silent",
    "specialize_float": True,
    "suppress_errors": False,
}
GRAPH_PREFIX = "__compiled_fn"
_ENTRY_GLOBALS = {"torch": torch, "__name__": __name__, "__builtins__": vars(builtins)}


@dataclass
class Capture:
    steps: list[Step]  # of its guards
    global_names: dict[str, Any]  # that the steps and the bytecode use
    bytecode: CodeType  # it collects the graph's arguments, calls it, and repeats the Python's effects
    traced: Traced
    literals: frozenset[str] | None  # the strings in the traced code, if a call may be tried without any effect
    codes: set[CodeType] = field(default_factory=set)  # all that Dynamo has just traced
    is_portable: bool = False  # the guards and the codes cover all that went into it

    def function(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """It takes the arguments of `_entry`."""
        names = {each: graph for each in self.bytecode.co_names if each.startswith(GRAPH_PREFIX)}
        return FunctionType(self.bytecode, self.global_names | names)


def _entry(module: nn.Module, args: Any, kwargs: Any, with_hooks: bool) -> Any:
    """Any `__call__` of the module's has run. This code itself runs only if Dynamo skips it."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    return module._call_impl(*args, **kwargs) if with_hooks else module.forward(*args, **kwargs)


class _Finished(BaseException):
    """It keeps Dynamo from running what it has made."""


class _Recorder:
    """Dynamo holds on to its backends for good, so this must be emptied."""

    def __init__(self, sizes: FreeSizes, has_hooks: bool) -> None:
        self.sizes, self.has_hooks = sizes, has_hooks
        self.traced: Traced | None = None
        self.took_a_constant = False

    def backend(self, graph: fx.GraphModule, examples: list[Any]) -> Any:
        self.frame = frame = TracedFrame()
        self.changes_state = frame.changes_state()
        if self.has_hooks and self.changes_state:  # one that keeps a list would need a new graph for each call
            raise Mistraced("it has hooks that change state")
        self.traced = traced = trace(graph, examples, frame, self.sizes, arguments=("args", "kwargs"))
        if not traced.is_repeatable:
            frame.check_errors_are_not_caught(graph.graph)
        placeholders = graph.graph.find_nodes(op="placeholder")
        self.caches = [compat.path_of(placeholders[index].meta["grapharg"].source) for index in traced.caches]
        implied = ["_hooks_with_kwargs"]
        if not torch.is_grad_enabled():
            implied += ["_backward_hooks", "_backward_pre_hooks"]
            # Each call takes the weights' fingerprint anyway, and at a third of the cost.
            fixed = set(traced.weights) - set(traced.buffers)
            frame.guard_types_alone({placeholders[index].meta["grapharg"].source for index in fixed})
        frame.drop_guards(lambda guard: guard.name.endswith(tuple(implied)))
        frame.drop_guards_of_unread_tables()
        return _Finished

    def note_bytecode(self, code: CodeType, bytecode: CodeType) -> None:
        if code is self.entry.__code__:
            self.bytecode = bytecode.replace()  # Dynamo's own has callbacks, which fail if it lives until Python exits

    def take_guards(self, _: CodeType, output: Any, *args: Any, **kwargs: Any) -> Any:
        if self.traced is not None:
            guards = [each for each in output.guards if each.create_fn_name() != "SHAPE_ENV"]
            self.steps = steps_of(output, guards, compat.size_conditions(output), self.caches)
            if any("get_num_threads" in code.co_names for code in self.frame.codes):
                self.steps.append(Step(0, "equals", "torch.get_num_threads()"))
            used = {*self.bytecode.co_names, *re.findall(r"G\['(\w+)'\]", " ".join(step.code for step in self.steps))}
            given = output.global_scope.items()
            self.global_names = {n: x for n, x in given if n in {*used, "__builtins__"} and GRAPH_PREFIX not in n}
        compat.forget_traced_tensors(output)
        raise _Finished

    def run(self, name: str, *call: Any, dynamic: bool | None) -> None:
        # Dynamo keeps what it has learnt of sizes under the code's name.
        self.entry = FunctionType(_entry.__code__.replace(co_name=name), dict(_ENTRY_GLOBALS))
        config, functions = compat.dynamo_config, compat.dynamo_functions
        evaluate = functions.invoke_and_store_as_constant

        def note_constant(*args: Any, **kwargs: Any) -> Any:
            self.took_a_constant = True
            return evaluate(*args, **kwargs)

        with (
            quietly(),
            generators_not_rewound(),
            config.patch({name: value for name, value in DYNAMO_SETTINGS.items() if hasattr(config, name)}),
            compat.error_on_graph_break(True),
            tracing_with(self.sizes),
            compat.convert_frame.register_bytecode_hook(self.note_bytecode),
            replaced_here(compat.convert_frame, "CheckFunctionManager", self.take_guards),
            replaced_here(functions, "invoke_and_store_as_constant", note_constant),
            without_diagnostics(),
            contextlib.suppress(_Finished),
        ):
            in_one_stack_chunk(partial(torch.compile(self.entry, backend=self.backend, dynamic=dynamic), *call))


def _calls_only_pytorch(graph: fx.Graph) -> bool:
    """The code of other functions, and the shape rules of other operators, are traced with no guard."""
    return not any(node.op in ("get_attr", "call_module") for node in graph.nodes) and all(
        str(node.target).startswith("aten.")
        if isinstance(node.target, compat.OpOverload | compat.OpOverloadPacket)
        else (getattr(node.target, "__module__", None) or "").partition(".")[0] in ("torch", "_operator", "math")
        for node in graph.nodes
        if node.op == "call_function"
    )


def _is_word(constant: Any) -> bool:
    return type(constant) is str and " " not in constant


def capture(call: dict[str, Any], name: str, frees_sizes: bool) -> Capture:
    """`call` holds the arguments of `_entry`. Call it in our turn, with one `name` for all captures of a module."""
    recorder = _Recorder(FreeSizes(frees_sizes), any(map(user_hooks, list(call["module"].modules())[1:])))
    try:
        recorder.run(name, *call.values(), dynamic=None if frees_sizes else False)
        if recorder.traced is None:
            raise NotCapturable("Dynamo skips it")
        is_portable = not recorder.took_a_constant and _calls_only_pytorch(recorder.traced.source)
        parts = recorder.steps, recorder.global_names, recorder.bytecode, recorder.traced
        literals = frozenset(x for code in recorder.frame.codes for x in nodes.leaves(code.co_consts) if _is_word(x))
        is_harmless = recorder.traced.is_repeatable and not recorder.changes_state
        return Capture(*parts, literals if is_harmless else None, recorder.frame.codes, is_portable)
    finally:
        compat.reset_code(recorder.entry.__code__)
        recorder.entry.__globals__.update(dict.fromkeys(recorder.entry.__globals__))  # Dynamo deletes some names later
        vars(recorder).clear()
