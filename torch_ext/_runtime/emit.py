"""Writes a graph as Python source: a function for eager calls and export, and a method for TorchScript."""

import math
import operator
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_ext import _torch_compat as compat
from torch_ext._frontend.interface import Slot, has_literal_keys
from torch_ext._fx import nodes
from torch_ext._fx.errors import NotCapturable
from torch_ext._library import native
from torch_ext._lowering.activations import ARITHMETIC
from torch_ext._passes.isolate import own
from torch_ext._runtime.buffers import Buffer
from torch_ext._runtime.partitions import RUN
from torch_ext._runtime.size_only import recall, with_recalls
from torch_ext._runtime.source import function_from, without_overloads
from torch_ext._torch_compat import pytree

aten = torch.ops.aten
TEMPLATES: dict[Any, str] = {
    aten.sym_size.int: "{}.size({})",
    aten.sym_numel.default: "{}.numel()",
    operator.getitem: "{}[{}]",
    operator.neg: "-{}",
    operator.pos: "{}",
    operator.abs: "abs({})",
    operator.pow: "{} ** {}",
    torch.sym_float: "{} * 1.0",
    torch.sym_max: "max({}, {})",
    torch.sym_min: "min({}, {})",
    torch.sym_sum: "sum({})",
    torch.sym_ite: "{1} if {0} else {2}",
    torch.sym_not: "not {}",
    compat.sym_sqrt: "{} ** 0.5",
    math.floor: "math.floor({})",
    math.ceil: "math.ceil({})",
    math.trunc: "int({})",
    torch.sym_int: "int({})",
} | {
    getattr(operator, name): f"{{}} {symbol} {{}}"
    for name, symbol in zip(
        ["add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"],
        ["+", "-", "*", "/", "//", "%", "==", "!=", "<", "<=", ">", ">=", "&", "|"],
        strict=True,
    )
}
ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)
LITERALS: tuple[Any, ...] = (type(None), bool, int, float, complex, str, *ENUMERATIONS)


def _function(header: str, lines: list[str], name: str = "forward") -> str:
    return "".join([f"def {name}({header}):\n", *(f"    {line}\n" for line in lines)])


def _guarded_from_torchscript(
    node: fx.Node, args: list[Any], parts: list[str], kwargs: dict[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """It reads True as 1, and drops `* 1` and `+ 0`, though they copy and may change the dtype."""
    if node.target in ARITHMETIC and isinstance(args[1], int) and args[1] in (0, 1) and nodes.shape(args[0]):
        return [parts[0], f"torch.tensor({parts[1]})", *parts[2:]], kwargs
    if node.target is aten.full.default and isinstance(args[1], bool):
        return parts, {**kwargs, "dtype": nodes.dtype(node)}
    return parts, kwargs


class Emitter:
    """Takes a graph with programs and buffers. `checks` are lines that come first."""

    def __init__(self, graph: fx.Graph, checks: Any = ()) -> None:
        self.inputs = [f"input_{index}" for index in range(len(graph.find_nodes(op="placeholder")))]
        self._graph, self._checks = graph, list(checks)
        self._names: dict[fx.Node, str] = {}
        self._scripted = False
        self._programs: list[str] | None = None  # while they are named by handles
        self._makers: list[str] = []

    def function(self) -> str:
        """From a list of the buffers, and the inputs, to a tuple. It names each overload."""
        self._scripted, self._programs = False, None
        body = [*self._checks, *self._steps(self._graph), f"return ({self._outputs()})"]
        return _function(", ".join(["_buffers: List[Tensor]", *self.inputs]), body)

    def eager_function(self) -> Callable[..., Any]:
        """The same for calls that nothing records, with a Memo for its first argument."""
        self._scripted, self._programs, self._makers = False, [], []
        body = [*self._checks, *self._steps(with_recalls(self._graph)), f"return ({self._outputs()})"]
        source = "".join([*self._makers, _function(", ".join(["_memo", "_buffers", *self.inputs]), body)])
        handles = list(map(native.register_program, self._programs))
        function = function_from(source, _handles=handles)
        for handle in handles:
            weakref.finalize(function, native.release_program, handle).atexit = False
        return function

    def methods(self, names: list[str], outputs: Any) -> str:
        """`forward` returns built-in containers shaped like `outputs`.

        It only hands its arguments on, since the model's `names` for them could hide anything that the body uses.
        """
        self._scripted, self._programs = True, None
        inputs, result = ", ".join(self.inputs), f"return {self._result(outputs)}"
        shortcut = [
            "if not torch.jit.is_scripting():",
            f"    ({self._outputs()}) = self._run({inputs})",
            f"    {result}",
        ]
        checks = [without_overloads(line) for line in self._checks]
        body, given = [*shortcut, *checks, *self._steps(self._graph), result], ", ".join(names)
        forward = _function(f"self, {given}", [f"return self._forward({given})"])
        return forward + _function(f"self, {inputs}", body, "_forward")

    def _outputs(self) -> str:
        return "".join(f"_output_{index}, " for index in range(len(self._graph.output_node().args[0])))  # type: ignore[arg-type]

    def _steps(self, graph: fx.Graph, inputs: list[str] | None = None) -> list[str]:
        names = self.inputs if inputs is None else inputs
        self._names = dict(zip(graph.find_nodes(op="placeholder"), names, strict=True))
        lines = []
        last_reads = nodes.last_reads(graph)
        for index, node in enumerate(graph.nodes):
            if node.op == "output":
                lines += [f"_output_{n} = {self._value(value)}" for n, value in enumerate(node.args[0])]
            elif node.op == "call_function":
                self._names[node] = f"_{index}"
                code = self._own(node) if node.target is own else self._call(node)
                lines.append(f"_{index} = {code}" if node.users else code)
                # Freed at once, a buffer is still in cache when the next layer takes it.
                lines += [f"del {self._names[source]}" for source in last_reads[node] if source.op != "placeholder"]
        return lines

    def _recall(self, node: fx.Node) -> str:
        names, sizes, name = self._names, [f"size_{n}" for n in range(len(node.args))], f"_make_{len(self._makers)}"
        body = [*self._steps(nodes.arguments(node)["recipe"], sizes), "return _output_0"]
        used = sorted({int(each) for each in re.findall(r"_buffers\[(\d+)\]", "\n".join(body))})
        self._makers.append(_function(", ".join(["_buffers", *sizes]), body, name))
        self._names = names
        return f"_memo({', '.join([name, '_buffers', str(used), *map(self._value, node.args)])})"

    def _call(self, node: fx.Node) -> str:
        if node.target is recall:
            return self._recall(node)
        args, kwargs = nodes.call_arguments(node)
        parts = list(map(self._value, args))
        if node.target is RUN and self._programs is not None:
            self._programs.append(args[0])
            parts[0] = f"_handles[{len(self._programs) - 1}]"
            return f"torch.ops.torch_ext.run_program._by_handle({', '.join(parts)})"
        if self._scripted:
            parts, kwargs = _guarded_from_torchscript(node, args, parts, kwargs)
        if node.target in TEMPLATES:
            return TEMPLATES[node.target].format(*(f"({part})" if part.startswith("-") else part for part in parts))
        if nodes.packet(node) is None:
            raise NotCapturable(f"forward calls {getattr(node.target, '__name__', node.target)} on a size")
        # To TorchScript a dtype is an integer, so only its name keeps it from being taken for a size.
        named = next((index for index, value in enumerate(args) if isinstance(value, ENUMERATIONS)), len(args))
        parts[named:] = [
            f"{label}={part}" for label, part in zip(list(node.kwargs)[named:], parts[named:], strict=False)
        ]
        parts += [f"{name}={self._value(value)}" for name, value in kwargs.items()]
        return f"torch.ops.{nodes.packet(node) if self._scripted else node.target}({', '.join(parts)})"

    def _own(self, node: fx.Node) -> str:
        source, given, copies = node.args
        code, order = self._value(source), list(map(int, given))  # type: ignore[arg-type]
        dense = "clone(memory_format=torch.contiguous_format)" if copies else "contiguous()"
        if order == sorted(order):
            return f"{code}.{dense}"
        ordered = f"{code}.permute({order}).{dense}.permute({[order.index(dim) for dim in sorted(order)]})"
        # TorchScript takes the rank of any conv2d for 4, though its input may lack a batch.
        has_rank = f"{code}.unsqueeze(0).dim() == {len(order) + 1}"
        return ordered if nodes.has_sure_rank(node) else f"{ordered} if {has_rank} else {code}.{dense}"

    def _value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self._names[value]
        if isinstance(value, Buffer):
            if not self._scripted:
                return f"_buffers[{value.index}]"
            return f"self.{value.name}" if value.name.isascii() else f"getattr(self, {value.name!r})"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if not isinstance(value, (torch.device, *LITERALS)):
            raise NotCapturable(f"forward passes a {type(value).__name__} to an operator")
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        kind: Any = next(each for each in type(value).__mro__ if each in LITERALS)
        return kind.__repr__(value)  # a subclass's own, such as an enumeration's, need not be source code

    def _result(self, structure: Any) -> str:
        """Built-in containers, shaped like the model's output."""
        if isinstance(structure, Slot):
            return f"_output_{structure.index}"
        if isinstance(structure, dict) and has_literal_keys(structure):
            return "{" + ", ".join(f"{key!r}: {self._result(item)}" for key, item in structure.items()) + "}"
        if isinstance(structure, list):
            return "[" + ", ".join(map(self._result, structure)) + "]"
        if isinstance(structure, tuple) or not pytree.tree_is_leaf(structure):
            items = structure if isinstance(structure, tuple) else pytree.tree_leaves(structure)
            return "(" + "".join(f"{self._result(item)}, " for item in items) + ")"
        return self._value(structure)
