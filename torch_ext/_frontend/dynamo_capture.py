"""Has Dynamo trace one call of a module as one graph, and takes its bytecode and its guards without running them."""

import abc
import builtins
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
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
from torch_ext._frontend.guard_scope import imported, is_importable
from torch_ext._frontend.guard_steps import Step, steps_of
from torch_ext._frontend.overhead import in_one_stack_chunk, without_diagnostics
from torch_ext._frontend.process import generators_not_rewound, quietly, replaced_here
from torch_ext._fx import nodes
from torch_ext._fx.errors import Mistraced, NotCapturable

DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "allow_rnn": True,
    "capture_scalar_outputs": True,
    "fake_tensor_cache_enabled": False,  # `repeats` does its work, and an entry is slow to make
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
    constant_calls: list[tuple[Step, Any]] = field(default_factory=list)  # that Dynamo made, with their results
    unguarded: str = ""  # something that went into it, and that none of these covers

    def function(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """It takes the arguments of `_entry`."""
        names = {each: graph for each in self.bytecode.co_names if each.startswith(GRAPH_PREFIX)}
        return FunctionType(self.bytecode, self.global_names | names)


def _entry(module: nn.Module, args: Any, kwargs: Any, with_hooks: bool) -> Any:
    """Any `__call__` of the module's has run. This code itself runs only if Dynamo skips it."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    return module._call_impl(*args, **kwargs) if with_hooks else module.forward(*args, **kwargs)


class Finished(BaseException):
    """It keeps Dynamo from running what it has made."""


class Recorder(abc.ABC):
    """Has Dynamo trace one call."""

    def __init__(self, sizes: FreeSizes) -> None:
        self.sizes, self.constant_calls, self.unguarded = sizes, list[tuple[Step, Any]](), ""
        self.frame: TracedFrame | None = None  # the backend sets it

    @abc.abstractmethod
    def backend(self, graph: fx.GraphModule, examples: list[Any]) -> Any: ...

    @abc.abstractmethod
    def note_guards(self, output: Any, frame: TracedFrame) -> None:
        """`output` is Dynamo's record of the frame."""

    def _note_bytecode(self, code: CodeType, bytecode: CodeType) -> None:
        if code is self.entry.__code__:
            self.bytecode = bytecode.replace()  # Dynamo's own has callbacks, which fail if it lives until Python exits

    def _note_constant(self, usual: Any, frame: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Of `assume_constant_result`. Another process can ask the function too, unless it takes or gives objects."""
        result = usual(frame, function, name, args, kwargs)
        is_plain = all(isinstance(each, compat.ConstantVariable) for each in (result, *args, *kwargs.values()))
        if is_plain and type(function) is FunctionType and is_importable(function):
            given = [each.as_python_constant() for each in args], {k: x.as_python_constant() for k, x in kwargs.items()}
            code = f"{imported(function.__module__, function.__name__)}(*{given[0]}, **{given[1]})"
            self.constant_calls.append((Step(0, "once", code), result.as_python_constant()))
        else:
            self.unguarded = f"the result of {name}"
        return result

    def _take_guards(self, _: CodeType, output: Any, *args: Any, **kwargs: Any) -> Any:
        if self.frame is not None:
            self.note_guards(output, self.frame)
        compat.forget_traced_tensors(output)
        raise Finished

    def run(self, name: str, *call: Any, dynamic: bool | None) -> None:
        # Dynamo keeps what it has learnt of sizes under the code's name.
        self.entry = FunctionType(_entry.__code__.replace(co_name=name), dict(_ENTRY_GLOBALS))
        config, functions = compat.dynamo_config, compat.dynamo_functions
        note_constant = partial(self._note_constant, functions.invoke_and_store_as_constant)
        with (
            quietly(),
            generators_not_rewound(),
            config.patch({name: value for name, value in DYNAMO_SETTINGS.items() if hasattr(config, name)}),
            compat.error_on_graph_break(True),
            tracing_with(self.sizes),
            compat.convert_frame.register_bytecode_hook(self._note_bytecode),
            replaced_here(compat.convert_frame, "CheckFunctionManager", self._take_guards),
            replaced_here(functions, "invoke_and_store_as_constant", note_constant),
            without_diagnostics(),
            contextlib.suppress(Finished),
        ):
            in_one_stack_chunk(partial(torch.compile(self.entry, backend=self.backend, dynamic=dynamic), *call))

    @contextlib.contextmanager
    def emptied_afterwards(self) -> Iterator[None]:
        """Dynamo holds on to its backends for good."""
        try:
            yield
        finally:
            compat.reset_code(self.entry.__code__)
            self.entry.__globals__.update(dict.fromkeys(self.entry.__globals__))  # Dynamo deletes some names later
            vars(self).clear()


def thread_count_steps(codes: set[CodeType]) -> list[Step]:
    asks = any("get_num_threads" in code.co_names for code in codes)
    return [Step(0, "equals", "torch.get_num_threads()")] if asks else []


def globals_of(output: Any, steps: list[Step], other_names: Iterable[str] = ()) -> dict[str, Any]:
    used = {"__builtins__", *other_names, *re.findall(r"G\['(\w+)'\]", " ".join(step.code for step in steps))}
    return {name: value for name, value in output.global_scope.items() if name in used and GRAPH_PREFIX not in name}


class _CaptureRecorder(Recorder):
    def __init__(self, sizes: FreeSizes, has_hooks: bool) -> None:
        super().__init__(sizes)
        self.has_hooks = has_hooks
        self.capture: Capture | None = None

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
        implied, self.weights = ["_hooks_with_kwargs"], set[Any]()
        if not torch.is_grad_enabled():
            implied += ["_backward_hooks", "_backward_pre_hooks"]
            # Each call takes the weights' fingerprint anyway, and at a third of the cost.
            fixed = set(traced.weights) - set(traced.buffers)
            self.weights = {placeholders[index].meta["grapharg"].source for index in fixed}
            frame.guard_types_alone(self.weights)
        frame.drop_guards(lambda guard: guard.name.endswith(tuple(implied)))
        frame.drop_guards_of_unread_tables()
        return Finished

    def note_guards(self, output: Any, frame: TracedFrame) -> None:
        steps, traced = steps_of(output, self.caches, self.weights) + thread_count_steps(frame.codes), self.traced
        names = globals_of(output, steps, self.bytecode.co_names)
        literals = literals_in(frame.codes) if traced.is_repeatable and not self.changes_state else None
        for_other_processes = frame.codes, self.constant_calls, self.unguarded or _foreign_call_in(traced.source)
        self.capture = Capture(steps, names, self.bytecode, traced, literals, *for_other_processes)


def _is_foreign(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op in ("get_attr", "call_module")
    if isinstance(node.target, compat.OpOverload | compat.OpOverloadPacket):
        return not str(node.target).startswith("aten.")
    return (getattr(node.target, "__module__", None) or "").partition(".")[0] not in ("torch", "_operator", "math")


def _foreign_call_in(graph: fx.Graph) -> str:
    """The code of functions that are not PyTorch's, and the shape rules of such operators, are traced with no guard."""
    return next((str(getattr(node.target, "__name__", node.target)) for node in graph.nodes if _is_foreign(node)), "")


def literals_in(codes: set[CodeType]) -> frozenset[str]:
    return frozenset(x for code in codes for x in nodes.leaves(code.co_consts) if type(x) is str and " " not in x)


def capture(call: dict[str, Any], name: str, frees_sizes: bool) -> Capture:
    """`call` holds the arguments of `_entry`. Call it in our turn, with one `name` for all captures of a module."""
    recorder = _CaptureRecorder(FreeSizes(frees_sizes), any(map(user_hooks, list(call["module"].modules())[1:])))
    with recorder.emptied_afterwards():
        recorder.run(name, *call.values(), dynamic=None if frees_sizes else False)
        if recorder.capture is None:
            raise NotCapturable("Dynamo skips it")
        return recorder.capture
