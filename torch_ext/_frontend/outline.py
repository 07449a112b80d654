"""Traces only the Python around a model's submodules, which takes a fraction of the time of a capture.

A submodule that is given nothing but tensors and constants becomes one opaque node. Its result enters the trace as a
new input, with every size free. Two calls with equal outlines run the same operators, and have the same effects.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_ext import _torch_compat as compat
from torch_ext._frontend import bytecode
from torch_ext._frontend.dynamo_capture import GRAPH_PREFIX, Finished, Recorder, globals_of, thread_count_steps
from torch_ext._frontend.dynamo_frame import TracedFrame
from torch_ext._frontend.free_sizes import OPAQUE_RESULT, FreeSizes
from torch_ext._frontend.guard_code import observations
from torch_ext._frontend.guard_steps import Step, steps_of
from torch_ext._frontend.process import replaced_here
from torch_ext._fx import nodes
from torch_ext._fx.errors import NotCapturable
from torch_ext._fx.layouts import known_size, tensors_anywhere_in

MOST_NODES = 400  # beyond these, two outlines take about as long as a capture
_serials = itertools.count()


@dataclass
class Outline:
    behavior: list[Any]  # its graph, its bytecode, and what it assumed of the opaque results
    steps: list[Step]  # of its guards on all else
    global_names: dict[str, Any]
    codes: set[CodeType]
    constant_calls: list[tuple[Step, Any]]


def _opaque_call(*_: Any) -> None:
    """Only the target of a node."""


def _is_plain(variable: Any) -> bool:
    """Nothing that a submodule could change, or through which it could reach the caller's other arguments."""
    if isinstance(variable, compat.TupleVariable):
        return all(map(_is_plain, variable.items))
    return isinstance(variable, compat.TensorVariable | compat.ConstantVariable)


def _zeros_like(node: fx.Node) -> Tensor:
    fake = node.meta["example_value"]
    return torch.zeros([*map(known_size, fake.shape)], dtype=fake.dtype, requires_grad=fake.requires_grad)


class _OutlineRecorder(Recorder):
    def __init__(self, root: nn.Module, results: list[tuple[str, Any]], in_pytorch: Callable[..., Any]) -> None:
        super().__init__(FreeSizes(True))
        self.root, self.results, self.in_pytorch = root, results, in_pytorch
        self.outline: Outline | None = None

    def inline(self, usual: Callable[..., Any], frame: Any, function: Any, args: Any, kwargs: Any, **more: Any) -> Any:
        if len(frame.output.graph.nodes) > MOST_NODES:
            raise NotCapturable("its outline is too long")
        if self._is_forward(function, args) and all(map(_is_plain, (*args[1:], *kwargs.values()))):
            return self._opaque_result(frame, args[0], args[1:], kwargs)
        return usual(frame, function, args, kwargs, **more)

    def _is_forward(self, function: Any, args: Any) -> bool:
        """Of a submodule that has weights."""
        if not args or not isinstance(args[0], compat.ModuleVariable) or args[0].source is None:
            return False
        module = args[0].value
        is_forward = getattr(function, "fn", None) is type(module).forward and "forward" not in vars(module)
        return is_forward and module is not self.root and any(True for _ in module.parameters())

    def _opaque_result(self, frame: Any, module: Any, args: Any, kwargs: Any) -> Any:
        if TracedFrame().changes_state() or frame.symbolic_torch_function_state.in_torch_function_mode():
            raise NotCapturable("a submodule could read what the model has just changed")
        given = (compat.path_of(module.source), *compat.dynamo_utils.proxy_args_kwargs(args, kwargs))
        node = frame.output.create_proxy("call_function", _opaque_call, given, {}).node
        index = len(frame.output.graph.find_nodes(op="call_function", target=_opaque_call)) - 1
        if index == len(self.results):
            self.results.append((repr(node.args), self._example_result(module.value, node.args[1:])))
        arguments, result = self.results[index]
        if arguments != repr(node.args):
            raise NotCapturable("a submodule gets other arguments")
        frame.output.global_scope[name := f"{OPAQUE_RESULT}{index}"] = result
        return compat.VariableTracker.build(frame, result, compat.dynamo_sources.GlobalSource(name))

    def _example_result(self, module: nn.Module, arguments: Any) -> Any:
        """Any values will do, since a capture's path through the Python does not depend on them."""
        zeros: Any = fx.map_arg(arguments, _zeros_like)
        result = self.in_pytorch(module, zeros[0], zeros[1], False)
        if {*map(id, tensors_anywhere_in(zeros))} & {*map(id, tensors_anywhere_in(result))}:
            raise NotCapturable("a submodule returns its input")
        return result

    def backend(self, graph: fx.GraphModule, examples: list[Any]) -> Any:
        self.frame = frame = TracedFrame()
        frame.guard_methods()
        holds_objects = any(node.op in ("get_attr", "call_module") for node in graph.graph.nodes)
        if holds_objects or frame.draws_in_python or bytecode.asks_for_strides(frame.codes):
            raise NotCapturable("its outline would not tell all that it does")
        self.rows = [(node.op, node.target, repr((node, node.args, node.kwargs))) for node in graph.graph.nodes]
        return Finished

    def note_guards(self, output: Any, frame: TracedFrame) -> None:
        steps = steps_of(output, is_wanted=lambda code: OPAQUE_RESULT not in code) + thread_count_steps(frame.codes)
        on_results = steps_of(output, is_wanted=lambda code: OPAQUE_RESULT in code)
        observed = observations(on_results, output.local_scope, output.global_scope)
        for step, value in zip(on_results, observed, strict=True):
            # It may stand for a size, of which other calls have other values.
            if step.code == f"v{step.depth}" and type(value) in (int, float):
                raise NotCapturable("it reads a number that a submodule returns")
        code, given = self.bytecode, output.global_scope
        names = [GRAPH_PREFIX if GRAPH_PREFIX in x else id(given[x]) if x in given else x for x in code.co_names]
        behavior = [self.rows, code.co_code, [*map(repr, nodes.leaves(code.co_consts))], names, on_results]
        self.outline = Outline(behavior, steps, globals_of(output, steps), frame.codes, self.constant_calls)


def _outline(call: dict[str, Any], results: list[tuple[str, Any]], in_pytorch: Callable[..., Any]) -> Outline:
    recorder = _OutlineRecorder(call["module"], results, in_pytorch)
    usual = compat.TranslatorBase.inline_user_function_return
    inline = replaced_here(compat.TranslatorBase, usual.__name__, lambda *a, **k: recorder.inline(usual, *a, **k))
    with recorder.emptied_afterwards(), inline:
        # Under a name that it has seen, Dynamo would make a symbol of the constant that differs.
        recorder.run(f"outline_{next(_serials)}", *call.values(), dynamic=None)
        if recorder.outline is None or recorder.unguarded or not results:
            raise NotCapturable("it has no outline")
        return recorder.outline


def equal_outlines(
    first: dict[str, Any], second: dict[str, Any], in_pytorch: Callable[..., Any]
) -> tuple[Outline, Outline] | None:
    """None unless the two calls are known to behave alike. Call it in our turn.

    `in_pytorch` takes the values of a call, and runs a module as if it were not optimized.
    """
    results: list[tuple[str, Any]] = []  # each opaque call of the first outline, and what it gave
    try:
        outlines = _outline(first, results, in_pytorch), _outline(second, results, in_pytorch)
    except (compat.TorchDynamoException, NotCapturable):
        return None
    return outlines if outlines[0].behavior == outlines[1].behavior else None
